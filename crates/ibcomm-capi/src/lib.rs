//! The C interface of ibcomm. `include/ibcomm.h` describes it, and is generated from this source.
//!
//! `cargo xtask install --prefix DIR` lays it out as `libibcomm.so` and `libibcomm.a`, with a
//! pkg-config file and a CMake package. Rust programs use the `ibcomm` crate instead.
//!
//! Every exported function has the same contract: each pointer is null, or valid for what the
//! header says of it. Null, and whatever else can be checked, is refused.

#![allow(non_camel_case_types, reason = "what the header shows has the header's names")]

// The header follows the order of these modules.
mod result;

mod builder;

mod communicator;

mod memory;

mod blocking;

mod nonblocking;

mod request;

// These export no function.
mod arguments;
mod bootstrap;
mod call;
mod cuda;
mod elements;
mod handle;

use std::ffi::c_char;

/// The version of the library that is running, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn ibcomm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
