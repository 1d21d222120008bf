//! `ibcomm info`.

use anyhow::{Context, Result, ensure};
use ibcomm::Launch;
use ibcomm_bootstrap::internal::{host_name, interfaces};
use ibcomm_transport::internal::can_read_own_memory;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};

use crate::memory::Device;
use crate::output;

const FEATURES: [(&str, bool); 4] = [
    ("verbs", cfg!(feature = "verbs")),
    ("cuda", cfg!(feature = "cuda")),
    ("opencl", cfg!(feature = "opencl")),
    ("nvtx", cfg!(feature = "nvtx")),
];

pub fn run() -> Result<u8> {
    let one = |line: String| Ok(vec![line]);
    let features = FEATURES.iter().filter(|(_, is_built)| *is_built).map(|(name, _)| name);
    let topics = [
        ("version", one(env!("CARGO_PKG_VERSION").to_owned())),
        ("features", one(output::list(features))),
        ("kernels", one(ibcomm_reduce::instruction_set().to_string())),
        ("host", one(host_name())),
        ("launcher", launcher()),
        ("shm", shared_memory()),
        ("verbs", verbs()),
        ("tcp", tcp()),
        ("cuda", devices(Device::Cuda)),
        ("opencl", devices(Device::Opencl)),
        ("locked memory", one(limit(Resource::Memlock, " bytes", 'l'))),
        ("open files", one(limit(Resource::Nofile, "", 'n'))),
    ];
    let lines = topics.map(|(topic, lines)| {
        let lines = lines.unwrap_or_else(|why| vec![format!("unavailable: {why:#}")]);
        format!("{topic:15}{}", lines.join(&format!("\n{:15}", "")))
    });
    output::print(lines.join("\n"))?;
    Ok(0)
}

fn launcher() -> Result<Vec<String>> {
    let launch = Launch::from_env()?;
    let describe = |launcher| format!("{launcher}, rank {} of {}", launch.rank(), launch.size());
    Ok(vec![output::list(launch.launcher().map(describe))])
}

fn shared_memory() -> Result<Vec<String>> {
    memfd_create("ibcomm", MemfdFlags::CLOEXEC).context("memfd_create failed")?;
    Ok(vec![match can_read_own_memory() {
        true => "available".to_owned(),
        false => "available, but process_vm_readv is refused: slices are copied twice".to_owned(),
    }])
}

#[cfg(feature = "verbs")]
fn verbs() -> Result<Vec<String>> {
    // The error's text holds its causes already.
    ibcomm_transport::verbs::describe_devices().map_err(|why| anyhow::anyhow!("{why}"))
}

#[cfg(not(feature = "verbs"))]
fn verbs() -> Result<Vec<String>> {
    Err(crate::failure::not_built("verbs"))
}

fn tcp() -> Result<Vec<String>> {
    let found = interfaces()?;
    ensure!(!found.is_empty(), "no network interface is up");
    Ok(found.iter().map(|it| format!("{} {}/{}", it.name, it.address, it.prefix_len)).collect())
}

/// Indices wrap around, so the list ends where a name comes again.
fn devices(device: Device) -> Result<Vec<String>> {
    let mut names = Vec::new();
    loop {
        let name = device.open(names.len())?.name().to_owned();
        if names.contains(&name) {
            return Ok(names);
        }
        names.push(name);
    }
}

fn limit(resource: Resource, unit: &str, flag: char) -> String {
    let limit = getrlimit(resource);
    let show = |value: Option<u64>| value.map_or("unlimited".to_owned(), |n| format!("{n}{unit}"));
    format!("{} (ulimit -{flag}); hard limit {}", show(limit.current), show(limit.maximum))
}
