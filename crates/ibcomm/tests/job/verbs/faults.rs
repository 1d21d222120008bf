//! Adapters, networks and hosts that are at fault.

use ibcomm::{Communicator, ErrorKind, LinkKind};
use ibcomm_transport::verbs::{Port, PortRequest};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::driver::{Event, driver};
use super::{LONG, exists, job};
use crate::failures::{Arrays, Flow, Trap, call_until_fault, shrink_to};
use crate::harness::{Job, assert_fails, await_signal, signal};
use crate::memory::Host;

/// What `rank` gets for a transport error that `culprit` met.
fn kind_of(rank: usize, culprit: usize) -> ErrorKind {
    if rank == culprit { ErrorKind::Transport } else { ErrorKind::PeerFailed }
}

#[test]
fn a_queue_pair_in_error_fails_every_rank_and_a_shrink_replaces_it() {
    let Some(job) = job(2) else { return };
    job.run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        let mut array = Host::Buffers.array(&comm, LONG);
        let outcome = call_until_fault(&mut *array, &mut comm, 1, || driver().fail_queue_pairs());
        let words = ["the link to rank 0", "error state"];
        assert_fails(outcome, kind_of(rank, 1), &words);
        shrink_to(comm, &[0, 1], &Host::Buffers, &*array).close().unwrap();
    });
}

/// Rank 0 has nothing to send that could fail, and rank 1 answers on the control connection.
#[test]
fn a_cut_network_fails_a_rank_that_only_receives() {
    let Some(job) = job(2) else { return };
    job.set("IBCOMM_TIMEOUT", "2m").run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        // The answer to the second shows that the first has been acknowledged.
        (0..2).for_each(|root| comm.broadcast(&mut [0], root).unwrap());
        if rank == 1 {
            await_signal("received");
            driver().fail_queue_pairs();
            await_signal("failed");
        }
        signal("received");
        let outcome = comm.broadcast(&mut [0], 1).and(comm.barrier());
        signal("failed");
        match rank {
            0 => drop(assert_fails(outcome, ErrorKind::Transport, &["rank 1", "does not answer"])),
            // It may find its own queue pair failed before it hears of that.
            _ => assert!(outcome.unwrap_err().to_string().contains("a work request failed")),
        }
    });
}

#[test]
fn a_failing_call_stops_all_queue_pairs_together_and_outlasts_one_that_never_flushes() {
    let Some(job) = job(3) else { return };
    job.run_bare(|rank| {
        let trap = Trap::default();
        let mut comm = trap.builder().build().unwrap();
        comm.alltoall_in_place(&mut [0; 3]).unwrap();
        if rank != 0 {
            signal(&format!("linked {rank}"));
            return await_signal("failed");
        }
        ["linked 1", "linked 2"].into_iter().for_each(await_signal);
        let handle = comm.abort_handle();
        trap.set(1, move || handle.abort());
        driver().events.clear();
        driver().never_flushes = true;
        let outcome = comm.barrier();
        let driver = driver();
        signal("failed");
        assert_fails(outcome, ErrorKind::Aborted, &[]);
        assert_eq!(driver.events, [Event::Stop, Event::Stop, Event::Destroy, Event::Destroy]);
        assert_eq!(driver.queue_pairs(), 0);
    });
}

fn verbs_only() -> ibcomm::Result<Communicator> {
    Communicator::builder().transport([LinkKind::Verbs]).build()
}

fn assert_works(mut comm: Communicator, link: LinkKind) {
    Host::Slices.array(&comm, 1000).try_call(&mut comm, Flow::Sum, None).unwrap();
    assert_eq!(comm.link_to(1 - comm.rank()), Some(link));
    comm.close().unwrap();
}

/// Once `body` has made verbs unusable on rank 0, that is an error if verbs was asked for, and
/// otherwise a warning. Both have the `words`.
fn check_unusable(words: &str, body: impl FnOnce(usize)) {
    let logs = Job::of(2).run_bare(|rank| {
        body(rank);
        assert_fails(verbs_only(), ErrorKind::Transport, &["names verbs", words]);
        // With no shared memory on rank 1, rank 0 needs a network.
        let builder = match rank {
            0 => Communicator::builder(),
            _ => Communicator::builder().transport([LinkKind::Verbs, LinkKind::Tcp]),
        };
        assert_works(builder.build().unwrap(), LinkKind::Tcp);
    });
    if let Some(log) = logs.first() {
        let is_warning = |line: &str| line.contains("falling back to TCP") && line.contains(words);
        assert!(log.lines().any(is_warning), "{log}");
    }
}

#[test]
fn unreadable_gid_entries_are_skipped() {
    if !exists() {
        return;
    }
    check_unusable("GID", |rank| {
        let port = Port::open(&PortRequest {
            allows: &|_, _| true,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            local_rank: 0,
            local_cpus: &[],
        });
        let shown = port.unwrap().to_string();
        let best = shown.split_once("GID ").map_or("0", |(_, index)| index.trim_end_matches(')'));
        driver().readable_gids = Some(vec![best.parse().unwrap()]);
        assert_works(verbs_only().unwrap(), LinkKind::Verbs);
        driver().readable_gids = (rank == 0).then(Vec::new);
    });
}

#[test]
fn a_low_limit_on_locked_memory_names_the_remedy() {
    if !exists() {
        return;
    }
    check_unusable("ulimit -l", |rank| {
        // Threads inherit this. Root could otherwise lock any amount.
        let mut held = capabilities(None).unwrap();
        held.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, held).unwrap();
        let limit = |bytes| {
            let lowered = Rlimit { current: Some(bytes), ..getrlimit(Resource::Memlock) };
            setrlimit(Resource::Memlock, lowered).unwrap();
        };

        limit(6 << 20);
        let comm = verbs_only().unwrap();
        assert_fails(comm.alloc::<u8>(8 << 20), ErrorKind::Transport, &["ulimit -l"]);
        assert_works(comm, LinkKind::Verbs);

        // The limit is reached when a link opens.
        let mut comm = verbs_only().unwrap();
        if rank == 0 {
            limit(64 << 10);
            signal("lowered");
        }
        await_signal("lowered");
        let words = ["could not open a link to rank 1", "ulimit -l"];
        assert_fails(comm.barrier(), kind_of(rank, 0), &words);
    });
}
