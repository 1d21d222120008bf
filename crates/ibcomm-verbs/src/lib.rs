//! Thin owning wrappers over InfiniBand and RoCE verbs, and the choice of a port.
//!
//! Every object holds a handle to its parent, so they may be dropped in any order. Only two things
//! are `unsafe`: registering memory, and posting a request that names memory.
//!
//! Two queue pairs pass a message in memory from `ibcomm-pool`. The `pingpong` example does the
//! same in both directions.
//!
//! ```no_run
//! use std::{error::Error, sync::Arc};
//!
//! use ibcomm_pool::{Keys, Pool, Region, Registrar, Registration};
//! use ibcomm_verbs::*;
//!
//! struct Adapter(ProtectionDomain);
//! struct Registered(MemoryRegion);
//!
//! impl Registrar for Adapter {
//!     unsafe fn register(
//!         &self,
//!         region: Region,
//!     ) -> Result<Box<dyn Registration>, Box<dyn Error + Send + Sync>> {
//!         // SAFETY: the pool keeps the region mapped while it is registered.
//!         let region = unsafe { self.0.register(region.start, region.len, Access::Local) }?;
//!         Ok(Box::new(Registered(region)))
//!     }
//! }
//!
//! impl Registration for Registered {
//!     fn keys(&self) -> Keys {
//!         Keys { local: self.0.local_key(), remote: self.0.remote_key() }
//!     }
//! }
//!
//! let host = Host::survey()?;
//! let choice = host.choose(&Wishes::default())?;
//! let context = Context::open(&choice.port.device)?;
//! let domain = context.protection_domain()?;
//! let pool = Pool::builder().registrar(Arc::new(Adapter(domain.clone()))).build()?;
//!
//! let queue = context.completion_queue(4, None)?;
//! let sizes = QueueSizes::new(1, 1);
//! let mut left = domain.queue_pair(&choice, &queue, sizes)?;
//! let mut right = domain.queue_pair(&choice, &queue, sizes)?;
//! left.connect(&right.endpoint(), Service::default())?;
//! right.connect(&left.endpoint(), Service::default())?;
//!
//! let (mut ping, mut pong) = (pool.alloc::<u8>(4)?, pool.alloc::<u8>(4)?);
//! ping.copy_from_slice(b"ping");
//! let from = Span::new(ping.as_ptr(), 4, ping.keys().unwrap().local);
//! let into = Span::new(pong.as_mut_ptr(), 4, pong.keys().unwrap().local);
//! // SAFETY: both buffers are left alone until both requests have completed.
//! unsafe {
//!     right.post_receive(1, &[into])?;
//!     left.post(&Request::new(2, Operation::Send, &[from]))?;
//! }
//! let (mut room, mut completed) = (Completions::new(), 0);
//! while completed < 2 {
//!     for completion in queue.poll(&mut room)? {
//!         completion.status()?;
//!         completed += 1;
//!     }
//! }
//! assert_eq!(&pong[..], b"ping");
//! # Ok::<(), Box<dyn Error>>(())
//! ```

mod choice;
mod completion;
mod device;
mod error;
mod memory;
mod port;
mod queue_pair;
mod request;
mod sysfs;

pub use choice::{Choice, Fabric, Host, NumaNode, Wishes};
pub use completion::{Completion, CompletionChannel, CompletionQueue, Completions};
pub use device::{Context, Device, Limits};
pub use error::{RequestError, VerbsError};
pub use memory::{Access, MemoryRegion, ProtectionDomain};
pub use port::{Gid, GidKind, LinkLayer, PortInfo, PortState};
pub use queue_pair::{Endpoint, QueuePair, QueueSizes, Service};
pub use request::{Operation, Remote, Request, Span};
