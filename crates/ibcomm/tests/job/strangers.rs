//! What a job exposes. A rank plays the stranger itself, and only on sockets that its job owns.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use ibcomm::{Bootstrap, Communicator, Launch, Rendezvous, Token};
use ibcomm_bootstrap::internal::handshake::{CHALLENGE_LEN, Dialer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Protocol, SockAddr, SockRef, Socket, Type};

use crate::harness::{Job, await_signal, is_rank, is_signalled, signal};
use crate::hosts::exercise;
use crate::hosts::site::{Site, is_root};
use crate::startup::{Port, Stage, line_up, start};

/// More than any listener keeps waiting.
const CROWD: usize = 150;

/// Where this process listens.
fn listeners() -> Vec<SockAddr> {
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let address = |file: fs::DirEntry| {
        // SAFETY: it is only asked about, and one that has been closed meanwhile gives an error.
        let file = unsafe { BorrowedFd::borrow_raw(file.file_name().to_str()?.parse().ok()?) };
        let socket = SockRef::from(&file);
        socket.local_addr().ok().filter(|_| socket.is_listener().unwrap_or(false))
    };
    files.filter_map(address).collect()
}

/// The IP addresses on which this process listens, in the order of their texts.
pub fn listening_on() -> Vec<String> {
    let ip = |address: &SockAddr| Some(address.as_socket()?.ip().to_string());
    let mut addresses: Vec<_> = listeners().iter().filter_map(ip).collect();
    addresses.sort();
    addresses
}

fn connect(address: &SockAddr) -> Socket {
    let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    socket.connect(address).unwrap();
    socket
}

/// Connections that say nothing, half a greeting, or garbage.
fn crowd(address: &SockAddr) -> Vec<Socket> {
    let stranger = |index: usize| {
        let mut socket = connect(address);
        let words: [&[u8]; 4] = [b"", b"", b"ibcomm", &[0xff; 1000]];
        // It may have been dropped already.
        let _ = socket.write_all(words[index % 4]);
        socket
    };
    (0..CROWD).map(stranger).collect()
}

/// Waits for the job to hang up, which it must do without saying more than `allowed` bytes.
fn assert_dropped(mut socket: Socket, allowed: usize) {
    let mut heard = Vec::new();
    let _ = socket.read_to_end(&mut heard);
    assert!(heard.len() <= allowed, "{heard:?}");
}

/// A wrong magic, a wrong version and a wrong token.
fn fail_handshakes(address: &SockAddr) {
    for (byte, change) in [(0, 1), (6, 2), (0, 0)] {
        let (mut socket, mut challenge) = (connect(address), [0; CHALLENGE_LEN]);
        socket.read_exact(&mut challenge).unwrap();
        let (_, mut response) = Dialer::respond(&Token::new("wrong"), &challenge).unwrap();
        response[byte] ^= change;
        socket.write_all(&response).unwrap();
        assert_dropped(socket, 0);
    }
}

/// Nothing ever times out in these jobs, so a stranger who delayed a rank would do so for ever.
fn patient_job(link: &str) -> Job {
    Job::of(3).set("IBCOMM_TRANSPORT", link).set("IBCOMM_LIVENESS", "none")
}

#[test]
fn strangers_delay_no_stage_of_start_up() {
    let port = Port::reserve();
    for (link, root) in ["shm", "tcp"].into_iter().zip(port.roots()) {
        patient_job(link).set("IBCOMM_ROOT", root).run_bare(|rank| {
            let (keep, kept) = mpsc::channel();
            let mut has_begun = false;
            let started = start(move |stage| match stage {
                Stage::Before(1) if rank > 0 => await_signal("crowded"),
                Stage::Waiting(1) if rank == 0 && !has_begun => {
                    let (keep, Some(door)) = (keep.clone(), listeners().pop()) else { return };
                    has_begun = true;
                    thread::spawn(move || {
                        keep.send(crowd(&door)).unwrap();
                        fail_handshakes(&door);
                        signal("crowded");
                    });
                }
                // Nobody accepts yet, so the ranks' own calls queue among these.
                Stage::After(2) => {
                    listeners().iter().for_each(|own| keep.send(crowd(own)).unwrap())
                }
                _ => {}
            });
            let mut comm = started.unwrap();
            exercise(&mut comm).and(comm.close()).unwrap();
            let strangers: Vec<_> = kept.iter().flatten().collect();
            assert!(strangers.len() >= CROWD);
            strangers.into_iter().for_each(|socket| assert_dropped(socket, CHALLENGE_LEN));
        });
    }
}

#[test]
fn strangers_delay_no_call_and_no_new_link() {
    for link in ["shm", "tcp"] {
        patient_job(link).run(|comm| {
            let (own, rank) = (listeners(), comm.rank());
            assert_eq!(own.len(), if link == "tcp" { 2 } else { 1 });
            assert_eq!(listening_on(), &["127.0.0.1"][..own.len() - 1]);
            thread::scope(|scope| {
                let crowds = scope.spawn(|| {
                    let mut crowds = Vec::new();
                    for _ in 0..4 {
                        crowds = own.iter().map(crowd).collect();
                        signal(&format!("crowded-{rank}"));
                        own.iter().for_each(fail_handshakes);
                    }
                    crowds
                });
                (0..3).for_each(|rank| await_signal(&format!("crowded-{rank}")));
                exercise(comm).unwrap();
                let _crowds = crowds.join().unwrap();
                exercise(comm).unwrap();
            });
        });
    }
}

#[test]
fn strangers_leave_a_rank_its_descriptors() {
    const FREE: usize = 40;
    patient_job("tcp").run(|comm| {
        let mut ports = [listeners().iter().find_map(SockAddr::as_socket).unwrap().port()];
        comm.broadcast(&mut ports, 0).unwrap();
        let mut crowds = Vec::new();
        match comm.rank() {
            0 => {
                let open = fs::read_dir("/proc/self/fd").unwrap().count() - 1;
                let few =
                    Rlimit { current: Some((open + FREE) as u64), ..getrlimit(Resource::Nofile) };
                setrlimit(Resource::Nofile, few).unwrap();
                signal("limited");
            }
            1 => {
                await_signal("limited");
                let door = SocketAddr::from((Ipv4Addr::LOCALHOST, ports[0])).into();
                crowds.extend((0..FREE).map(|_| connect(&door)));
                // Once the last has been challenged, or dropped, all have been accepted.
                let _ = crowds.last().unwrap().read(&mut [0]);
                signal("crowded");
            }
            _ => {}
        }
        await_signal("crowded");
        exercise(comm).unwrap();
    });
}

#[test]
fn a_silent_stranger_is_dropped_at_the_liveness_limit() {
    Job::of(2).set("IBCOMM_TRANSPORT", "tcp").set("IBCOMM_LIVENESS", "3s").run(|comm| {
        let strangers: Vec<_> = listeners().iter().map(connect).collect();
        assert_eq!(strangers.len(), 2);
        strangers.into_iter().for_each(|socket| assert_dropped(socket, CHALLENGE_LEN));
        exercise(comm).unwrap();
    });
}

#[test]
fn the_token_never_crosses_the_wire() {
    const PAYLOAD: &[u8] = b"payloads are not encrypted";
    let Some(site) = Site::new(1, "") else { return };
    let job = site.job(&[0, 0]).set("IBCOMM_TRANSPORT", "tcp").set("IBCOMM_ROOT", "127.0.0.1:7000");
    job.run_bare(|rank| {
        // This network namespace holds nothing but the job.
        let every_packet = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let mut tap = Socket::new(Domain::PACKET, Type::DGRAM, Some(every_packet)).unwrap();
        tap.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
        let recorder = thread::spawn(move || {
            let (mut wire, mut packet) = (Vec::new(), [0; 1 << 16]);
            loop {
                let is_over = is_signalled("closed-0") && is_signalled("closed-1");
                match tap.read(&mut packet) {
                    Ok(len) => wire.extend_from_slice(&packet[..len]),
                    Err(_) if is_over => return wire,
                    Err(_) => {}
                }
            }
        });
        line_up("tapped", rank, 2);
        let mut comm = Communicator::from_env().unwrap();
        comm.broadcast(&mut PAYLOAD.to_vec(), 0).and(comm.close()).unwrap();
        signal(&format!("closed-{rank}"));

        let wire = recorder.join().unwrap();
        let crossed = |bytes: &[u8]| wire.windows(bytes.len()).any(|window| window == bytes);
        assert!(crossed(PAYLOAD) && crossed(env!("CARGO_PKG_VERSION").as_bytes()));
        let secret = env::var("IBCOMM_TOKEN").unwrap();
        assert!(!crossed(secret.as_bytes()));
        let of_job = Rendezvous::new(Launch::from_env().unwrap()).token().unwrap();
        for token in [Token::new(&secret), of_job.derive(b"rendezvous"), of_job] {
            // SAFETY: a token is nothing but its key.
            assert!(!crossed(&unsafe { std::mem::transmute::<Token, [u8; 32]>(token) }));
        }
    });
}

#[test]
fn another_user_gets_no_shared_memory() {
    const NOBODY: libc::uid_t = 65534;
    if !is_root() && !is_rank() {
        return println!("skipped: only root can be two users");
    }
    let Some(site) = Site::new(1, "ip addr add 10.9.1.1/24 dev eth0") else { return };
    site.job(&[0; 3]).set("IBCOMM_ROOT", "10.9.1.1:7000").run_bare(|rank| {
        // SAFETY: it only changes this process's user.
        let become_user = |user| assert_eq!(unsafe { libc::seteuid(user) }, 0);
        become_user(if rank == 2 { NOBODY } else { 0 });
        let mut comm = Communicator::from_env().unwrap();
        exercise(&mut comm).unwrap();
        assert_eq!(listening_on(), ["127.0.0.1"]);
        let unix: Vec<_> = listeners().into_iter().filter(SockAddr::is_unix).collect();
        become_user(0);
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!((maps.contains("ibcomm-link"), unix.len()), (rank != 2, usize::from(rank != 2)));
        // Another user is not even challenged, so knowing the token would not help.
        let other_user = thread::spawn(move || {
            rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(NOBODY)).unwrap();
            unix.iter().for_each(|own| assert_dropped(connect(own), 0));
        });
        other_user.join().unwrap();
        comm.close().unwrap();
    });
}
