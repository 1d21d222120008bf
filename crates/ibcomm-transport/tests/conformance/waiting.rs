//! Flow control, sleeping and waking.

use std::thread;

use ibcomm_transport::{LinkKind, Usage};

use crate::end::{End, KIB, MIB, Message, NAP, PATIENCE, check, finish, sleep, stall};
use crate::pair::Kind;

/// Arms `end`, once it can do no more alone.
pub fn fall_asleep(end: &mut End) {
    loop {
        stall(end);
        end.link.arm().unwrap();
        if !end.step().unwrap() {
            return;
        }
        end.link.disarm().unwrap();
    }
}

pub fn a_send_that_may_not_lend_needs_no_receiver(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    // The first message lets the receiver find out what it could borrow.
    check(&mut near, &mut far, [Message::plain(1)]);
    for usage in [Usage::Store, Usage::Reduce] {
        for pooled_source in [false, true] {
            let lent = Message::pooled(64 * KIB, usage);
            near.tell(&mut far, Message { pooled_source, may_lend: false, ..lent });
            finish(&mut [&mut near]).unwrap();
            finish(&mut [&mut far]).unwrap();
        }
    }
}

pub fn a_full_link_holds_the_sender_back(kind: Kind) {
    // TCP counts bytes alone, and the others count messages too.
    let tiny = (kind.link_kind() != LinkKind::Tcp).then_some((8, 300));
    for (len, count) in [(48 * KIB + 1, 100)].into_iter().chain(tiny) {
        let (mut near, mut far) = kind.pair();
        (0..count).for_each(|_| near.tell(&mut far, Message::plain(len)));
        stall(&mut near);
        assert!((1..count).contains(&near.sends.transfers.len()), "some go, and some wait");
        finish(&mut [&mut near, &mut far]).unwrap();
    }
}

pub fn an_idle_link_lets_its_end_sleep(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    check(&mut near, &mut far, [Message::plain(8), Message::pooled(MIB, Usage::Store)]);
    // A late acknowledgement may end a sleep, but not every sleep.
    let slept = (0..10).any(|_| {
        far.link.arm().unwrap();
        assert_eq!(far.link.peek().unwrap(), None);
        let woken = sleep(&[&mut far], NAP);
        far.link.disarm().unwrap();
        !woken
    });
    assert!(slept);
}

pub fn a_message_wakes_the_receiver(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    for message in [Message::plain(0), Message::plain(8), Message::pooled(MIB, Usage::Store)] {
        near.tell(&mut far, message);
        fall_asleep(&mut far);
        stall(&mut near);
        assert!(sleep(&[&mut far], PATIENCE), "{message:?}");
        far.link.disarm().unwrap();
        finish(&mut [&mut near, &mut far]).unwrap();
    }
}

pub fn room_and_returned_loans_wake_the_sender(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    for message in [Message::plain(3 * MIB), Message::pooled(3 * MIB, Usage::Store)] {
        near.tell(&mut far, message);
        fall_asleep(&mut near);
        while !near.is_finished() {
            stall(&mut far);
            // The receiver may have been stalled by a slow adapter, and not yet by the sender.
            let woken = (0..PATIENCE.as_millis() / NAP.as_millis() / 2).any(|_| {
                far.step().unwrap();
                sleep(&[&mut near], NAP)
            });
            assert!(woken, "{message:?}");
            near.link.disarm().unwrap();
            fall_asleep(&mut near);
        }
        near.link.disarm().unwrap();
        finish(&mut [&mut far]).unwrap();
    }
}

pub fn ends_on_two_threads_keep_each_other_going(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    for index in 0..120 {
        let len = if index % 10 < 3 { 150 * KIB + index } else { index * 3 };
        let message = match index % 3 {
            0 => Message { may_lend: true, ..Message::plain(len) },
            1 => Message::pooled(len, Usage::Reduce),
            _ => Message::pooled(len, Usage::Store),
        };
        near.tell(&mut far, message);
        far.tell(&mut near, message);
    }
    // Each end leaves as soon as it has finished, as a rank does.
    thread::scope(|scope| {
        for mut end in [near, far] {
            scope.spawn(move || finish(&mut [&mut end]).unwrap());
        }
    });
}
