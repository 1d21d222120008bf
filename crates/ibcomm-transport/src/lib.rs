//! Links between two ranks: shared memory, TCP and verbs, behind one trait.
//!
//! A [`Link`] is ordered, reliable, flow-controlled and never blocks. A message either travels in
//! a slot that the link owns, or lends a range of the sender's memory until the receiver has read
//! it. The receiver can compute on a message where it lies.
//!
//! A [`TcpLink`] needs only a socket. The other two need a pool and a handshake, and are made by
//! the crate `ibcomm`.
//!
//! ```
//! use std::net::{TcpListener, TcpStream};
//! use ibcomm_transport::{Link, Outgoing, Stamp, Target, TcpLink};
//!
//! let listener = TcpListener::bind("127.0.0.1:0")?;
//! let mut near = TcpLink::new(TcpStream::connect(listener.local_addr()?)?)?;
//! let mut far = TcpLink::new(listener.accept()?.0)?;
//!
//! let (text, mut received) = (*b"hello", [0; 5]);
//! let message = Outgoing::new(Stamp([1, 2, 3]), text.as_ptr(), text.len());
//! // SAFETY: `text` outlives the link's use of it.
//! while unsafe { near.send(&message) }?.is_none() {}
//!
//! while far.peek()?.is_none() {}
//! let target = Target::at(received.as_mut_ptr(), received.len());
//! // SAFETY: `received` outlives the link's use of it.
//! while unsafe { far.read(&target) }?.is_none() {}
//! assert_eq!(received, text);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod exchange;
#[cfg(any(test, feature = "_fuzz"))]
mod fuzz;
mod link;
mod loop_link;
mod shm;
#[cfg(feature = "_simulation")]
mod simulated;
mod tcp;
#[cfg(feature = "verbs")]
#[doc(hidden)]
pub mod verbs;

pub use error::LinkError;
pub use link::{
    DONE, GRAIN, Incoming, Link, LinkCounters, LinkKind, Moved, Outgoing, Stamp, Target, Ticket,
    Usage,
};
pub use tcp::TcpLink;

/// What sibling crates need. Not part of the stable interface.
#[doc(hidden)]
pub mod internal {
    /// Entry points for fuzzers.
    #[cfg(any(test, feature = "_fuzz"))]
    pub mod fuzz {
        pub use crate::fuzz::*;
    }
    pub use crate::exchange::{Exchange, PeerFault};
    pub use crate::link::{FIRST_SLEEP, LinkSocket};
    pub use crate::loop_link::LoopLink;
    pub use crate::shm::{
        Answer, DeviceLoans, DeviceReader, Offer, ShmLink, ShmSetup, Side, can_read_own_memory,
    };
    #[cfg(feature = "_simulation")]
    pub use crate::simulated::{Conditions, Fabric, Medium};
}
