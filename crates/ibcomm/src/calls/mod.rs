//! The forms that a call takes.

mod device;
mod host;
mod request;
mod scope;
mod table;
pub mod untyped;

pub use self::device::OnDevice;
pub use self::request::{OwnedBuffer, Request, RequestError};
pub use self::scope::{Scope, ScopeOnDevice};
