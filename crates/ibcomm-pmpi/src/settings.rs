//! The settings that the drop-in reads itself. ibcomm reads the others.

use std::ffi::{CStr, c_int, c_void};
use std::fmt::Display;
use std::time::Duration;

use ibcomm::internal::{parse_duration, parse_switch};
use ibcomm_bootstrap::internal::variable;

use crate::mpi;

const DEFAULT_COMMUNICATORS: usize = 32;

const GPU_QUERIES: [&CStr; 4] = [
    c"MPIX_Query_cuda_support",
    c"MPIX_Query_rocm_support",
    c"MPIX_Query_hip_support",
    c"MPIX_Query_ze_support",
];

#[derive(Default)]
pub struct Settings {
    /// Zero after a bad setting, so that nothing is served.
    pub most_communicators: usize,
    pub timeout: Option<Duration>,
    /// None by default, since a rank that a debugger has stopped does not answer.
    pub liveness: Option<Duration>,
    pub names_transport: bool,
    pub may_get_gpu_buffers: bool,
}

impl Settings {
    /// # Safety
    /// This thread may call MPI.
    pub unsafe fn read() -> Self {
        let read = || -> Result<Self, String> {
            let only_host_buffers = setting("IBCOMM_PMPI_HOST_BUFFERS", parse_switch)?;
            let transport = setting("IBCOMM_TRANSPORT", str::parse::<String>)?;
            Ok(Self {
                most_communicators: setting("IBCOMM_PMPI_COMMUNICATORS", str::parse)?
                    .unwrap_or(DEFAULT_COMMUNICATORS),
                timeout: setting("IBCOMM_TIMEOUT", parse_duration)?.flatten(),
                liveness: setting("IBCOMM_LIVENESS", parse_duration)?.flatten(),
                names_transport: transport.is_some_and(|links| !links.eq_ignore_ascii_case("auto")),
                // SAFETY: the caller's promise.
                may_get_gpu_buffers: only_host_buffers != Some(true)
                    && unsafe { mpi_takes_gpu_buffers() },
            })
        };
        read()
            .inspect_err(|why| tracing::error!("{why}: all calls stay with the MPI"))
            .unwrap_or_default()
    }
}

fn setting<T, E: Display>(
    name: &'static str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, String> {
    let text = variable(name).map_err(|error| error.to_string())?;
    text.map(|text| parse(&text).map_err(|why| format!("{name}={text:?}: {why}"))).transpose()
}

/// # Safety
/// This thread may call MPI.
unsafe fn mpi_takes_gpu_buffers() -> bool {
    let is_on =
        |name| matches!(variable(name), Ok(Some(value)) if parse_switch(&value) != Ok(false));
    ["I_MPI_OFFLOAD", "MPICH_GPU_SUPPORT_ENABLED"].into_iter().any(is_on)
        || GPU_QUERIES.into_iter().filter_map(mpi::symbol).any(|query| {
            // SAFETY: each has this type in every MPI that has it.
            unsafe {
                std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(query.as_ptr())() > 0
            }
        })
}
