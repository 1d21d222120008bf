//! Peers that leave, and links that are revoked.

use std::thread;
use std::time::Instant;

use ibcomm_transport::{LinkError, LinkKind, Usage};

use crate::end::{
    End, KIB, MIB, Message, NAP, PATIENCE, POISON, Taking, check, finish, sleep, stall,
};
use crate::pair::Kind;
use crate::waiting::fall_asleep;

#[track_caller]
fn assert_disconnected<T: std::fmt::Debug>(result: Result<T, LinkError>) {
    assert!(matches!(result, Err(LinkError::Disconnected)), "{result:?}");
}

/// Sleeps once on an end whose peer has gone and has nothing more on its way.
fn assert_gone_after_one_sleep(end: &mut End) {
    end.link.arm().unwrap();
    if end.link.peek().is_ok() {
        assert!(sleep(&[end], PATIENCE));
    }
    end.link.disarm().unwrap();
    assert_disconnected(end.link.peek());
}

fn take_a_bite(end: &mut End) {
    let started = Instant::now();
    while !end.take().unwrap() {
        assert!(started.elapsed() < PATIENCE);
        thread::yield_now();
    }
}

pub fn what_was_flushed_outlives_the_sender(kind: Kind) {
    // Enough messages that a link with credits returns some, to nobody.
    for (len, count) in [(8, 1), (100, 60), (20 * KIB, 3)] {
        for notices_first in [false, true] {
            let (mut near, mut far) = kind.pair();
            (0..count).for_each(|_| near.tell(&mut far, Message::plain(len)));
            finish(&mut [&mut near]).unwrap();
            if notices_first {
                near.link.begin_revoke(true);
            }
            drop(near);
            if notices_first {
                far.link.arm().unwrap();
                sleep(&[&mut far], NAP);
                far.link.disarm().unwrap();
            }
            finish(&mut [&mut far]).unwrap();
            assert_gone_after_one_sleep(&mut far);
            assert!(far.link.flush().unwrap());
        }
    }
}

pub fn a_peer_that_leaves_wakes_a_sleeper(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    near.tell(&mut far, Message::plain(8));
    fall_asleep(&mut far);
    near.link.revoke();
    assert!(sleep(&[&mut far], PATIENCE));
    far.link.disarm().unwrap();
    assert_disconnected(far.link.peek());
}

pub fn a_blocked_sender_learns_that_the_receiver_left(kind: Kind) {
    let len = 4 * MIB;
    for message in [
        Message::plain(len),
        Message::pooled(len, Usage::Reduce),
        Message::pooled(len, Usage::Store),
    ] {
        let (mut near, mut far) = kind.pair();
        near.tell(&mut far, message);
        stall(&mut near);
        drop(far);
        assert_disconnected(finish(&mut [&mut near]));
    }
}

pub fn a_receiver_that_leaves_with_everything_fails_nobody(kind: Kind) {
    for usage in [Usage::Reduce, Usage::Store] {
        let (mut near, mut far) = kind.pair();
        near.tell(&mut far, Message::pooled(40 * KIB, usage));
        while near.send().unwrap() {}
        assert!(near.link.flush().unwrap());
        finish(&mut [&mut far]).unwrap();
        drop(far);
        assert_gone_after_one_sleep(&mut near);
        finish(&mut [&mut near]).unwrap();
    }
}

/// Whatever the receiver is told is right must be what was sent, not what came after.
pub fn a_revoked_loan_is_never_confirmed(kind: Kind) {
    for (pooled_source, pooled_target) in [(true, true), (true, false), (false, false)] {
        for (taking, bites_before) in [(Taking::Read, 0), (Taking::View, 0), (Taking::Both, 2)] {
            let (mut near, mut far) = kind.pair();
            check(&mut near, &mut far, [Message::plain(1)]);
            let lent = Message::pooled(3 * MIB, Usage::Store);
            let bite = 16 * KIB;
            near.tell(&mut far, Message { pooled_source, pooled_target, taking, bite, ..lent });
            stall(&mut near);
            (0..bites_before).for_each(|_| take_a_bite(&mut far));

            near.link.revoke();
            near.sends.transfers[0].memory.poison();
            assert_disconnected(finish(&mut [&mut far]));
            let confirmed = far.receives.transfers[0].confirmed(&mut *far.link);
            assert!(!confirmed.contains(&POISON), "{pooled_source} {pooled_target} {taking:?}");
        }
    }
}

pub fn a_revoked_link_leaves_its_targets_alone(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    near.tell(&mut far, Message::pooled(4 * MIB, Usage::Store));
    // A second message keeps the sender waiting, even where the first is read in one call.
    near.tell(&mut far, Message::pooled(4 * MIB, Usage::Store));
    stall(&mut near);
    take_a_bite(&mut far);
    far.link.revoke();
    let target = &far.receives.transfers[0].memory;
    target.poison();
    assert_disconnected(finish(&mut [&mut near]));
    if kind.link_kind() == LinkKind::Verbs {
        // Time for any answer to a read that is still on its way.
        thread::sleep(10 * NAP);
    }
    assert!(target.snapshot() == vec![POISON; 4 * MIB]);
}
