//! Errors that say what failed and what to do about it.

use std::ffi::CStr;
use std::{fmt, io};

use ibverbs_sys::{self as sys, ibv_wc_status as status};
use rustix::process::{Resource, getrlimit};

use crate::sysfs;

/// Why a verbs call, or the choice of a port, failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VerbsError {
    /// The host has no verbs device.
    #[error(
        "there is no verbs device; if this host has an adapter, load its driver and ib_uverbs, \
         install its provider (ibverbs-providers), and give a container /dev/infiniband"
    )]
    NoDevice,
    /// No device has the name that was asked for.
    #[error("there is no verbs device named {0}; `ibv_devices` lists them")]
    UnknownDevice(String),
    /// The kernel lists a device that this process cannot open.
    #[error(
        "could not open {device}: {cause} (let this user read and write /dev/infiniband/uverbs*, \
         and give a container those files)"
    )]
    Open {
        /// The device's name.
        device: String,
        /// What the library said.
        cause: io::Error,
    },
    /// No port can be used. There is a reason for each.
    #[error("no verbs port can be used: {}", .0.join("; "))]
    NoPort(Vec<String>),
    /// The process may not lock as much memory as the adapter needs.
    #[error(
        "could not {action} on {device}: at least {needed} bytes of locked memory are needed, and \
         the limit is {limit}; raise it with `ulimit -l unlimited`, with memlock in \
         /etc/security/limits.conf, with LimitMEMLOCK=infinity in the launcher's systemd unit, or \
         with `--ulimit memlock=-1` for a container"
    )]
    LockedMemory {
        /// What was being done.
        action: &'static str,
        /// The device's name.
        device: String,
        /// The bytes asked for, and those that the process had locked already.
        needed: u64,
        /// The process's limit, in bytes.
        limit: u64,
    },
    /// A queue pair refused to change state.
    #[error("could not move a queue pair on {port} {transition} ({attributes}): {cause}{remedy}")]
    Transition {
        /// The device and port.
        port: String,
        /// The states, such as "from INIT to RTR".
        transition: &'static str,
        /// The attributes that were being set.
        attributes: String,
        /// What the driver said.
        cause: io::Error,
        /// Advice, where the cause suggests any.
        remedy: &'static str,
    },
    /// Any other call failed.
    #[error("could not {action} on {device}: {cause}")]
    Call {
        /// What was being done.
        action: &'static str,
        /// The device's name.
        device: String,
        /// What the driver said.
        cause: io::Error,
    },
}

impl VerbsError {
    #[cold]
    pub(crate) fn call(action: &'static str, device: &str, cause: io::Error) -> Self {
        Self::Call { action, device: device.to_owned(), cause }
    }

    /// The error of a call that tried to lock `bytes`, from `errno`.
    pub(crate) fn locking(action: &'static str, device: &str, bytes: usize) -> Self {
        let cause = io::Error::last_os_error();
        // The kernel says EPERM for a limit of zero, and ENOMEM for any other.
        let refused = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
        let needed = sysfs::pinned_bytes().saturating_add(bytes as u64);
        match getrlimit(Resource::Memlock).current {
            Some(limit) if refused && needed > limit => {
                Self::LockedMemory { action, device: device.to_owned(), needed, limit }
            }
            _ => Self::call(action, device, cause),
        }
    }
}

/// Most verbs return an error number. Some providers negate it, or return -1 and set `errno`.
#[inline]
pub(crate) fn check(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// The status of a work request that failed. Its queue pair is now in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub struct RequestError {
    pub(crate) status: status::Type,
    pub(crate) vendor_code: u32,
}

impl RequestError {
    /// Whether the request was only discarded because its queue pair had already failed.
    pub fn is_flush(&self) -> bool {
        self.status == status::IBV_WC_WR_FLUSH_ERR
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it returns a static string for every value.
        let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(self.status)) }.to_string_lossy();
        let remedy = match self.status {
            status::IBV_WC_RETRY_EXC_ERR => {
                "; the peer's adapter does not answer: check that both ports are up and on one \
                 network, and on RoCE that the GIDs reach each other (`ping`), that the switches \
                 pass the path MTU, and that the traffic class is lossless"
            }
            status::IBV_WC_WR_FLUSH_ERR => {
                "; its queue pair is in the error state: see `dmesg` for faults of the adapter"
            }
            status::IBV_WC_LOC_PROT_ERR => "; its memory is not registered under its key",
            status::IBV_WC_REM_ACCESS_ERR => "; the peer's memory is not registered for it",
            _ => "",
        };
        write!(f, "a work request failed: {text} (vendor code {:#x}){remedy}", self.vendor_code)
    }
}
