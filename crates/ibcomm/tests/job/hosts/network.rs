//! Odd names and addresses.

use std::net::UdpSocket;
use std::process::Command;
use std::{fs, thread};

use ibcomm::{Communicator, ErrorKind};
use ibcomm_testing::skip;

use super::exercise;
use super::site::Site;
use crate::harness::{Job, assert_fails, await_signal, is_rank, signal};
use crate::startup::{Stage, has_met, start};
use crate::strangers::listening_on;

/// Every rank must listen on its entry of `addresses` alone, if it has one, and get right results.
fn check_addresses(job: Job, addresses: &[&str]) {
    job.run(|comm| {
        assert_eq!(listening_on().join(" "), addresses[comm.rank()]);
        exercise(comm).unwrap();
    });
}

/// `spare0` has the same address on every host, as Docker's bridge has, and the only common subnet.
const ROUTED: &str = "ip addr add 10.9.$n.1/24 dev eth0; ip route add 10.9.0.0/16 dev eth0; dead_end spare0 10.0.0.1/24";

#[test]
fn a_bridge_with_the_same_address_on_every_host_is_not_used() {
    let Some(site) = Site::new(2, ROUTED) else { return };
    // With a list of interfaces, the way to the root no longer decides.
    for interfaces in ["", "spare0,eth0"] {
        let job = site.job(&[0, 1, 0, 1]).set("IBCOMM_INTERFACE", interfaces);
        check_addresses(
            job.set("IBCOMM_ROOT", "10.9.1.1:7000"),
            &["10.9.1.1", "10.9.2.1"].repeat(2),
        );
    }
}

#[test]
fn a_job_on_one_host_listens_only_on_loopback_whatever_its_root() {
    let Some(site) = Site::new(1, ROUTED) else { return };
    let job =
        |link| site.job(&[0, 0]).set("IBCOMM_ROOT", "10.9.1.1:7000").set("IBCOMM_TRANSPORT", link);
    check_addresses(job("shm"), &[""; 2]);
    check_addresses(job("tcp"), &["127.0.0.1"; 2]);

    // Where the launcher tells that there is one host, not even the rendezvous uses the network.
    job("shm").run_bare(|rank| {
        let variables = format!("IBCOMM_RANK= IBCOMM_SIZE= TORCHELASTIC_RUN_ID=a RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2");
        for (name, value) in variables.split(' ').filter_map(|pair| pair.split_once('=')) {
            // SAFETY: the only other thread is the test's main one, which waits.
            unsafe { std::env::set_var(name, value) };
        }
        if rank == 1 {
            await_signal("listening");
        }
        let started = start(|stage| {
            assert!(listening_on().is_empty());
            if stage == Stage::Waiting(1) {
                signal("listening");
            }
        });
        started.unwrap().close().unwrap();
    });
}

#[test]
fn a_root_whose_name_is_loopback_on_its_own_host() {
    let hosts = "[ $n = 1 ] && own=127.0.1.1 || own=10.9.1.1; replace /etc/hosts \"$own first\"";
    let Some(site) = Site::new(2, &format!("{ROUTED}\n{hosts}")) else { return };
    for (interfaces, at_first) in
        [("", "10.0.0.1 10.9.1.1 127.0.1.1"), ("^spare0", "10.9.1.1 127.0.1.1")]
    {
        let job = site
            .job(&[0, 1, 0])
            .set("IBCOMM_ROOT", "first:7000")
            .set("IBCOMM_INTERFACE", interfaces);
        job.run_bare(|rank| {
            if rank > 0 {
                await_signal(&format!("come-{rank}"));
            }
            let mut next = 1;
            let started = start(move |stage| {
                let listening = listening_on().join(" ");
                if (rank, stage) != (0, Stage::Waiting(1)) || listening.is_empty() {
                } else if next == 1 || (next == 2 && has_met()) {
                    assert_eq!(listening, [at_first, "10.9.1.1 127.0.1.1"][next - 1]);
                    signal(&format!("come-{next}"));
                    next += 1;
                }
            });
            let mut comm = started.unwrap();
            assert_eq!(listening_on(), [["10.9.1.1", "10.9.2.1"][rank % 2]]);
            exercise(&mut comm).and(comm.close()).unwrap();
        });
    }
}

#[test]
fn hosts_with_only_ipv6() {
    if fs::metadata("/proc/net/if_inet6").is_err() && !is_rank() {
        return skip("network", "the kernel has no IPv6");
    }
    let script = "ip addr del 127.0.0.1/8 dev lo; ip addr add fd00::$n/64 dev eth0 nodad";
    let Some(site) = Site::new(2, script) else { return };
    for root in ["", "[::1]:7000"] {
        let job = site.job(&[0, 0]).set("IBCOMM_TRANSPORT", "tcp");
        check_addresses(job.set("IBCOMM_ROOT", root), &["::1"; 2]);
    }
    for interfaces in ["", "eth0"] {
        let job = site.job(&[0, 1, 1]).set("IBCOMM_INTERFACE", interfaces);
        check_addresses(
            job.set("IBCOMM_ROOT", "[fd00::1]:7000"),
            &["fd00::1", "fd00::2", "fd00::2"],
        );
    }
}

#[test]
fn a_host_that_goes_silent_during_start_up_is_named_at_the_liveness_limit() {
    let Some(site) = Site::new(2, ROUTED) else { return };
    let job = site.job(&[0, 1]).set("IBCOMM_ROOT", "10.9.1.1:7000").set("IBCOMM_LIVENESS", "2s");
    job.run_bare(|rank| {
        let started = start(move |stage| {
            if (rank, stage) == (1, Stage::After(1)) {
                let unplug = "PATH=$PATH:/usr/sbin:/sbin; ip link set dev eth0 down";
                assert!(Command::new("sh").args(["-c", unplug]).status().unwrap().success());
            }
        });
        let error = assert_fails(started, ErrorKind::PeerFailed, &["IBCOMM_LIVENESS"]);
        assert_eq!(error.rank(), Some(1 - rank));
    });
}

/// The only name server is on the host's own loopback.
const OWN_RESOLVER: &str = "replace /etc/nsswitch.conf 'hosts: files dns'
    replace /etc/hosts '127.0.0.1 localhost'
    replace /etc/resolv.conf 'nameserver 127.0.0.1
options timeout:30 attempts:5'
    [ ! -d /run/nscd ] || mount -t tmpfs none /run/nscd";

#[test]
fn a_root_name_that_comes_late_or_changes_is_followed() {
    let Some(site) = Site::new(2, &format!("{ROUTED}\n{OWN_RESOLVER}")) else { return };
    site.job(&[0, 1]).set("IBCOMM_ROOT", "first:7000").run_bare(|rank| {
        // In this mount namespace the file is the site's own. At first rank 1 gets a stale address.
        let mut ticks = 0;
        let hook = move || {
            ticks += 1;
            match (rank, ticks) {
                (1, 50) => fs::write("/etc/hosts", "10.9.2.1 first\n").unwrap(),
                (0, 50) | (1, 300) => fs::write("/etc/hosts", "10.9.1.1 first\n").unwrap(),
                _ => {}
            }
        };
        Communicator::builder().wait_hook(hook).build().unwrap().close().unwrap();
    });
}

#[test]
fn a_lookup_that_hangs_neither_outlasts_the_timeout_nor_starves_the_hook() {
    let Some(site) = Site::new(2, OWN_RESOLVER) else { return };
    site.job(&[0, 1]).set("IBCOMM_ROOT", "first:7000").set("IBCOMM_TIMEOUT", "1s").run_bare(|_| {
        let (mute_server, caller) =
            (UdpSocket::bind("127.0.0.1:53").unwrap(), thread::current().id());
        let (called, calls) = std::sync::mpsc::channel();
        let hook = move || called.send(thread::current().id()).unwrap();
        let words = ["cannot look up", "first:7000", "IBCOMM_ROOT", "no name server has answered"];
        assert_fails(Communicator::builder().wait_hook(hook).build(), ErrorKind::Timeout, &words);
        assert_eq!(calls.try_recv(), Ok(caller));
        mute_server.recv(&mut [0; 512]).unwrap();
    });
}
