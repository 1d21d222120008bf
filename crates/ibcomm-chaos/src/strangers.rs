//! Connections without the token, to the sockets on which this very process listens.

use std::os::fd::{FromRawFd, RawFd};
use std::time::Duration;
use std::{fs, mem, thread};

use fastrand::Rng;
use socket2::{Socket, Type};

use crate::driver::report_wrong;

const ROUNDS: usize = 12;

pub fn visit(mut dice: Rng) {
    let mut staying = Vec::new();
    for _ in 0..ROUNDS {
        // While a copy of the listener is open, its address can't pass to another process.
        for listener in own_listeners() {
            let Ok(address) = listener.local_addr() else { continue };
            if address.as_socket().is_some_and(|address| address.ip().is_unspecified()) {
                report_wrong(format!("it listens on all addresses: {:?}", address.as_socket()));
                continue;
            }
            let Ok(stranger) = Socket::new(address.domain(), Type::STREAM, None) else { continue };
            if stranger.connect_timeout(&address, Duration::from_secs(1)).is_err() {
                continue;
            }
            let mut garbage = vec![0xff; [0, 0, 1, 8, 40, 72, 500, 60_000][dice.usize(..8)]];
            if dice.u8(..4) > 0 {
                dice.fill(&mut garbage);
            }
            // It may well have been hung up on already.
            let _ = stranger.send_with_flags(&garbage, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
            match dice.u8(..3) {
                0 => staying.push(stranger),
                1 => _ = stranger.set_linger(Some(Duration::ZERO)),
                _ => {}
            }
        }
        thread::sleep(Duration::from_micros(dice.u64(..8000)));
    }
    // They stay for as long as the process lives.
    mem::forget(staying);
}

fn own_listeners() -> Vec<Socket> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers: Vec<RawFd> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let copy = |number| {
        // SAFETY: at worst the number has been closed, and this fails. A copy is this code's own.
        unsafe {
            let copy = libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0);
            (copy >= 0).then(|| Socket::from_raw_fd(copy))
        }
    };
    numbers.into_iter().filter_map(copy).filter(|it| it.is_listener().unwrap_or(false)).collect()
}
