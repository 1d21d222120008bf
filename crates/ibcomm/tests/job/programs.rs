//! Random programs against the model: mixed calls, groups, lengths, types and chunk sizes, blocking
//! or not. `IBCOMM_TEST_SEEDS=100..200` runs other seeds.

use ibcomm::{Algorithm, Communicator, Element, bf16};

use crate::harness::Job;
use crate::memory::{Host, Memory, Order, dispatch};
use crate::model::{Case, Dice, KINDS};

fn draw<T: Element>(comm: &Communicator, dice: &mut Dice, most: usize) -> Case<T> {
    let (kind, len, is_even) = (dice.pick(&KINDS), dice.len(most), dice.below(2) == 0);
    Case::new(comm, kind, len, is_even, dice)
}

/// Several calls are outstanding at once, with blocking ones among them. Ranks differ in which.
fn burst<T: Element>(comm: &mut Communicator, dice: &mut Dice, most: usize) {
    let cases: Vec<Case<T>> = (0..=dice.below(6)).map(|_| draw(comm, dice, most)).collect();
    let mut outputs: Vec<_> = cases.iter().map(|case| case.output.clone()).collect();
    let mut own_dice = Dice((dice.below(1 << 30) + comm.rank()) as u64);
    comm.scope(|scope| {
        for (case, output) in cases.iter().zip(&mut outputs) {
            let (call, in_place) = (case.call(), case.input.is_none());
            let order = Order { call, in_place, is_scoped: true, ranges: Default::default() };
            let input = case.input.as_deref().unwrap_or_default();
            match own_dice.below(4) {
                0 => dispatch!(blocking scope, order, input, &mut output[..])?,
                1 => drop(dispatch!(started scope, order, input, &mut output[..])?.test()),
                _ => drop(dispatch!(started scope, order, input, &mut output[..])?),
            }
        }
        Ok(())
    })
    .unwrap();
    cases.iter().zip(&outputs).for_each(|(case, output)| case.check(output));
}

fn step<T: Element>(comm: &mut Communicator, memory: &impl Memory, dice: &mut Dice, most: usize) {
    let most = most / size_of::<T>();
    match dice.below(4) {
        0 => burst::<T>(comm, dice, most),
        _ => {
            let is_scoped = (dice.below(3) + comm.rank()).is_multiple_of(3);
            draw::<T>(comm, dice, most).run(comm, memory, is_scoped);
        }
    }
}

/// `most` bounds the bytes of a call, or of each of its parts.
pub fn program(
    comm: &mut Communicator,
    memory: &impl Memory,
    mut dice: Dice,
    steps: usize,
    most: usize,
) {
    for _ in 0..steps {
        match dice.below(20) {
            0 if steps > 4 => {
                let places: Vec<_> =
                    (0..comm.size()).map(|_| (dice.below(2), dice.below(3))).collect();
                let (color, key) = places[comm.rank()];
                let mut group = comm.split(color, key).unwrap();
                let peers = || places.iter().enumerate().filter(|(_, place)| place.0 == color);
                let ahead = peers().filter(|&(rank, place)| (place.1, rank) < (key, comm.rank()));
                assert_eq!((group.rank(), group.size()), (ahead.count(), peers().count()));
                program(
                    &mut group,
                    memory,
                    Dice((dice.below(1 << 30) + color) as u64),
                    steps / 4,
                    most,
                );
                group.close().unwrap();
            }
            1 => comm.barrier().unwrap(),
            2..6 => step::<u8>(comm, memory, &mut dice, most),
            6..11 => step::<bf16>(comm, memory, &mut dice, most),
            11..16 => step::<f32>(comm, memory, &mut dice, most),
            _ => step::<i64>(comm, memory, &mut dice, most),
        }
    }
}

#[test]
fn random_programs_agree_with_the_model() {
    let seeds = std::env::var("IBCOMM_TEST_SEEDS").unwrap_or("0..24".to_owned());
    let (first, end) = seeds.split_once("..").expect("a range such as 100..200");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut dice = Dice(seed);
        let ranks = 1 + dice.below(7);
        let (chunk, most) = dice.pick(&[(8, 300), (200, 9000), (16 << 10, 150_000), (0, 300_000)]);
        let forced = Algorithm::ALL.get(seed as usize % (Algorithm::ALL.len() + 2));
        let job = Job::of(ranks)
            .set("IBCOMM_TEST_SEED", seed)
            .set("IBCOMM_ALGORITHM", forced.map_or("auto".to_owned(), Algorithm::to_string))
            .set("IBCOMM_CHUNKSIZE", if chunk > 0 { chunk.to_string() } else { String::new() })
            .set_on(dice.below(2 * ranks), "IBCOMM_TRANSPORT", "tcp");
        job.run(|comm| program(comm, &Host::Either, dice, 40, most));
    }
}
