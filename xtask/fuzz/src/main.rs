//! One program for every wire decoder. `IBCOMM_FUZZ_TARGET` chooses one; without that, it lists them.
//!
//! `cargo xtask fuzz` builds it around libFuzzer. An ordinary build runs the files that it is given.

#![cfg_attr(fuzzing, no_main)]

use std::sync::LazyLock;
use std::{env, fs, path, process};

use ibcomm::internal::fuzz as engine;
use ibcomm_bootstrap::internal::fuzz as bootstrap;
use ibcomm_staging::internal::fuzz as staging;
use ibcomm_transport::internal::fuzz as transport;

/// A name, the entry point, and the inputs to start from.
struct Target(&'static str, fn(&[u8]), fn() -> Vec<Vec<u8>>);

const TARGETS: &[Target] = &[
    Target("handshake", bootstrap::handshake, zeros),
    Target("rendezvous", bootstrap::rendezvous, framed_variants),
    Target("startup", engine::startup, engine::startup_seeds),
    Target("control", engine::control, variants),
    Target("stamp", engine::stamp, zeros),
    Target("mail", engine::mail, zeros),
    Target("shm", transport::shm, transport::shm_seeds),
    Target("tcp", transport::tcp, transport::tcp_seeds),
    #[cfg(feature = "verbs")]
    Target("verbs-address", transport::verbs_address, transport::verbs_address_seeds),
    #[cfg(feature = "verbs")]
    Target("verbs-frame", transport::verbs_frame, transport::verbs_frame_seeds),
    Target("ipc", staging::ipc, staging::ipc_seeds),
];

/// In these formats a zero is a valid tag, number or length.
fn zeros() -> Vec<Vec<u8>> {
    [24, 64, 256].map(|len| vec![0; len]).into()
}

/// Each variant of an enum in postcard's format, with as many zeros as its fields may need.
fn variants() -> Vec<Vec<u8>> {
    let variant = |tag| [0, 1, 3, 32].map(|zeros| [vec![tag], vec![0; zeros]].concat());
    (0..8).flat_map(variant).collect()
}

fn framed_variants() -> Vec<Vec<u8>> {
    let frame = |body: &Vec<u8>| [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
    variants().iter().map(frame).collect()
}

/// The chosen entry point, after its seeds have been written to `IBCOMM_FUZZ_CORPUS`.
static DECODER: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let Ok(name) = env::var("IBCOMM_FUZZ_TARGET") else {
        TARGETS.iter().for_each(|Target(name, ..)| println!("{name}"));
        process::exit(0);
    };
    let Target(_, decoder, seeds) = TARGETS.iter().find(|it| it.0 == name).expect("a known target");
    if let Some(corpus) = env::var_os("IBCOMM_FUZZ_CORPUS") {
        for (index, seed) in seeds().iter().enumerate() {
            let file = path::Path::new(&corpus).join(format!("seed-{index}"));
            fs::write(file, seed).expect("a writable corpus");
        }
    }
    *decoder
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: LazyLock::force(&DECODER), |bytes: &[u8]| DECODER(bytes));

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let decoder = *DECODER;
    env::args_os().skip(1).try_for_each(|file| fs::read(file).map(|bytes| decoder(&bytes)))
}
