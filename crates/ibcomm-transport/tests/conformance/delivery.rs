//! What is sent arrives: whole, in order and under its stamp.

use std::cell::RefCell;

use ibcomm_transport::{DONE, GRAIN, LinkCounters, Usage};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::end::{KIB, MIB, Message, Taking, check, finish};
use crate::pair::Kind;

pub fn a_new_link_is_idle(kind: Kind) {
    let (mut near, _far) = kind.pair();
    let link = &mut near.link;
    assert_eq!(link.kind(), kind.link_kind());
    assert_eq!(link.peek().unwrap(), None);
    assert!(link.flush().unwrap());
    assert!(link.send_is_done(DONE).unwrap() && link.read_is_done(DONE).unwrap());
    assert_eq!(link.counters(), LinkCounters::default());
}

pub fn messages_keep_their_order_and_stamps(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    // Small ones must not overtake the loans among them.
    let messages = (0..400).map(|index| match index % 100 {
        7 => Message::pooled(100 * KIB, Usage::Store),
        9 => Message::pooled(20 * KIB, Usage::Reduce),
        _ => Message::plain(index % 40),
    });
    check(&mut near, &mut far, messages);
    assert_eq!(far.link.peek().unwrap(), None);
}

pub fn empty_messages_arrive(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    let ways = [
        Message::plain(0),
        Message::pooled(0, Usage::Store),
        Message::pooled(0, Usage::Reduce),
        Message { taking: Taking::View, ..Message::plain(0) },
    ];
    check(&mut near, &mut far, ways.into_iter().cycle().take(200).chain([Message::plain(1)]));
    assert_eq!(far.link.peek().unwrap(), None);
}

pub fn every_small_length_arrives(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    let both = |len| [Message::plain(len), Message::pooled(len, Usage::Reduce)];
    check(&mut near, &mut far, (0..=300).flat_map(both));
}

pub fn lengths_around_slot_borders_arrive(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    for border in [4, 8, 32, 64, 96, 128, 256].map(|kib| kib * KIB) {
        // A header may or may not count towards a slot.
        for len in [-33, -32, -31, -8, -1, 0, 1, 7, 8, 9].map(|by| border.strict_add_signed(by)) {
            let ways = [
                Message { may_lend: len % 2 == 0, taking: Taking::Both, ..Message::plain(len) },
                Message::pooled(len, Usage::Reduce),
                Message { pooled_target: len % 2 == 0, ..Message::pooled(len, Usage::Store) },
            ];
            check(&mut near, &mut far, ways);
        }
    }
}

pub fn every_way_to_send_meets_every_way_to_take(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    for ways in 0..32 {
        let bit = |index: u32| ways >> index & 1 == 1;
        let message = |len| Message {
            pooled_source: bit(0),
            pooled_target: bit(1),
            may_lend: bit(2),
            usage: if bit(3) { Usage::FanOut } else { Usage::Reduce },
            taking: if bit(4) { Taking::Read } else { Taking::View },
            ..Message::plain(len)
        };
        check(&mut near, &mut far, [5, 1000, 20 * KIB + 3, 300 * KIB + 5].map(message));
    }
}

pub fn a_message_can_be_taken_in_parts(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    let sizes = [(29, 1), (200, 3), (2000, GRAIN), (70 * KIB, 1001)];
    // These leave a few bytes of a slot, or of what a link has fetched, behind.
    let crumbs = [(300 * KIB, 64 * KIB - 3), (300 * KIB, 128 * KIB - GRAIN - 1)];
    for (len, bite) in sizes.into_iter().chain(crumbs) {
        for taking in [Taking::View, Taking::Read, Taking::Both] {
            let ways = [
                Message { may_lend: true, ..Message::plain(len) },
                Message::pooled(len, Usage::Reduce),
                Message::pooled(len, Usage::Store),
            ];
            check(&mut near, &mut far, ways.map(|way| Message { taking, bite, ..way }));
        }
    }
}

pub fn both_directions_flow_at_once(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    let len = 2 * MIB + 1;
    for message in [
        Message::plain(len),
        Message::pooled(len, Usage::Reduce),
        Message::pooled(len, Usage::Store),
        Message { taking: Taking::View, ..Message::pooled(len, Usage::Store) },
    ] {
        far.tell(&mut near, message);
        check(&mut near, &mut far, [message]);
    }
}

fn any_message() -> impl Strategy<Value = Message> {
    let len = prop_oneof![6 => 0..300_usize, 3 => 0..40 * KIB, 1 => 0..400 * KIB];
    let usage = select(&[Usage::Store, Usage::FanOut, Usage::Reduce]);
    let taking = select(&[Taking::View, Taking::Read, Taking::Both]);
    let bites = prop_oneof![Just(1_usize), 2..9_usize];
    (len, any::<[bool; 3]>(), usage, taking, bites).prop_map(
        |(len, [pooled_source, pooled_target, may_lend], usage, taking, bites)| {
            let bite = len / bites + 1;
            Message { len, pooled_source, pooled_target, may_lend, usage, taking, bite }
        },
    )
}

/// The cases share one link, so that each finds its rings and credits in another state.
pub fn random_traffic_arrives(kind: Kind) {
    let config = Config {
        cases: 20,
        rng_seed: RngSeed::Fixed(0x1bc0),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let ends = RefCell::new(kind.pair());
    // After each message is queued, each end gets its own number of turns.
    let events = prop::collection::vec((any::<bool>(), any_message(), 0..4, 0..3), 1..60);
    let outcome = TestRunner::new(config).run(&events, |events| {
        let (near, far) = &mut *ends.borrow_mut();
        for (outward, message, near_turns, far_turns) in events {
            if outward {
                near.tell(far, message)
            } else {
                far.tell(near, message)
            }
            (0..near_turns).try_for_each(|_| near.step().map(drop))?;
            (0..far_turns).try_for_each(|_| far.step().map(drop))?;
        }
        finish(&mut [near, far])?;
        prop_assert_eq!((near.link.peek()?, far.link.peek()?), (None, None));
        Ok(())
    });
    outcome.unwrap();
}
