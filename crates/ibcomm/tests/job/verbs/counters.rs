//! What an allreduce costs on verbs, by count. An emulated device shows that as well as a real one.

use ibcomm::{Algorithm, Communicator, Op, Stats};
use ibcomm_collectives::internal::{Action, Step};
use ibcomm_collectives::{Collective, Layout};
use tracing::Level;

use super::job;

/// In `f32`. On up to four ranks no block has a tail so short that a link would rather copy it.
const LARGE: usize = 3 << 17;
/// In `f32`. Every block has some.
const SMALL: usize = 16;
/// More than a link has credits for.
const SMALL_CALLS: u64 = 72;
const SEVERAL: u64 = 3;

/// The counters before and after so many allreduces of `Buffer`s, which follow one that warms up.
fn around(comm: &mut Communicator, calls: u64, len: usize, in_place: bool) -> (Stats, Stats) {
    let [mut input, mut output] = [(); 2].map(|()| comm.alloc::<f32>(len).unwrap());
    // An emulated CPU would take longer over all elements than over the call.
    let samples = (0..len).step_by(len / SMALL);
    let mut call = |comm: &mut Communicator| {
        let [own, sum] = [comm.rank() + 1, (1..=comm.size()).sum()].map(|value| value as f32);
        samples.clone().for_each(|at| (input[at], output[at]) = (own, own));
        match in_place {
            true => comm.allreduce_in_place(&mut output, Op::Sum).unwrap(),
            false => comm.allreduce(&input, &mut output, Op::Sum).unwrap(),
        }
        assert!(samples.clone().all(|at| output[at] == sum));
    };
    call(comm);
    let before = comm.stats();
    (0..calls).for_each(|_| call(comm));
    (before, comm.stats())
}

/// How many steps of the last allreduce were of one `kind`.
fn steps(comm: &Communicator, kind: fn(&Action) -> bool) -> u64 {
    let (algorithm, layout) = (comm.stats().last_algorithm.unwrap(), Layout::one_host(comm.size()));
    let plan = algorithm.plan(Collective::Allreduce, comm.rank(), &layout).unwrap();
    plan.steps().iter().filter(|Step { action, .. }| kind(action)).count() as u64
}

/// Closes `comm`, and returns the log in which each link gives its own counters.
fn close_with_log(comm: Communicator) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let log = tracing_subscriber::fmt().with_max_level(Level::DEBUG).with_ansi(false);
    let log = log.with_writer(file.reopen().unwrap()).finish();
    tracing::subscriber::with_default(log, || comm.close().unwrap());
    std::fs::read_to_string(file).unwrap()
}

fn check_large(ranks: usize, algorithm: Option<Algorithm>) {
    let Some(job) = job(ranks) else { return };
    job.run_bare(|_| {
        let mut comm = Communicator::builder().algorithm(algorithm).build().unwrap();
        for in_place in [false, true] {
            let (before, after) = around(&mut comm, 1, LARGE, in_place);
            let context = format!("in place: {in_place}\n{before:?}\n{after:?}");
            assert!(before.registrations > 0, "{context}");
            assert_eq!(after.registrations, before.registrations, "{context}");
            assert_eq!(after.copied_bytes, before.copied_bytes, "{context}");
            assert_eq!(steps(&comm, |action| matches!(action, Action::Copy { .. })), 0);
            // No allreduce can send less.
            let least = 2 * size_of::<[f32; LARGE]>() * (ranks - 1) / ranks;
            assert_eq!(after.sent_bytes - before.sent_bytes, least as u64, "{context}");
        }
        let (links, log) = (comm.stats().links, close_with_log(comm));
        let most_in_flight = |line: &str| line.split_once("most_in_flight=")?.1.parse().ok();
        let by_link: Vec<u64> = log.lines().filter_map(most_in_flight).collect();
        assert!(by_link.len() == links && by_link.iter().all(|&most| most >= SEVERAL), "{log}");
    });
}

#[test]
fn a_large_call_registers_and_copies_nothing_and_keeps_each_link_busy() {
    (2..=4).for_each(|ranks| check_large(ranks, None));
    check_large(3, Some(Algorithm::Ring));
}

#[test]
fn a_small_call_costs_one_work_request_for_each_step_that_sends() {
    for ranks in 2..=4 {
        let Some(job) = job(ranks) else { return };
        job.run(|comm| {
            for in_place in [false, true] {
                let (before, after) = around(comm, SMALL_CALLS, SMALL, in_place);
                let sends = steps(comm, |action| matches!(action, Action::Send { .. }));
                let requests = after.work_requests - before.work_requests;
                assert!(sends > 0 && requests == sends * SMALL_CALLS, "{before:?}\n{after:?}");
                assert_eq!(after.registrations, before.registrations);
            }
        });
    }
}
