//! The link over InfiniBand and RoCE.
//!
//! A rank opens one [`Port`], and gives its [`registrar`](Port::registrar) to its pool. For each
//! link, both ends [`prepare`](Port::prepare), trade [addresses](PendingLink::address) over a
//! socket, and [`connect`](PendingLink::connect). Neither may send until both have connected.

mod connection;
mod inbox;
mod link;
mod memory;
mod outbox;
mod port;
pub(crate) mod setup;
pub(crate) mod wire;

pub use link::VerbsLink;
pub use port::{Fabric, Port, PortRequest, describe_devices};
pub use setup::PendingLink;

use crate::LinkError;

fn adapter(error: ibcomm_verbs::VerbsError) -> LinkError {
    LinkError::Adapter(Box::new(error))
}
