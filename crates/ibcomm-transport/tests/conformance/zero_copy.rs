//! What moving bytes costs, by the links' own counters.

use ibcomm_transport::{LinkKind, Usage};

use crate::end::{KIB, MIB, Message, check};
use crate::pair::Kind;

pub fn counters_count_what_was_sent(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    check(&mut near, &mut far, [0, 8, 1000].map(Message::plain));
    let (sender, receiver) = (near.link.counters(), far.link.counters());
    assert_eq!((sender.messages, sender.sent_bytes, sender.copied_bytes), (3, 1008, 1008));
    assert_eq!((receiver.messages, receiver.sent_bytes, receiver.copied_bytes), (0, 0, 1008));
    assert_eq!(sender.work_requests, if kind.link_kind() == LinkKind::Verbs { 3 } else { 0 });
}

pub fn pool_memory_is_not_copied(kind: Kind) {
    for usage in [Usage::Reduce, Usage::Store] {
        let (mut near, mut far) = kind.pair();
        let lens = [64 * KIB, 64 * KIB + 8, 2 * MIB + 100];
        check(&mut near, &mut far, lens.map(|len| Message::pooled(len, usage)));
        let total = lens.iter().sum::<usize>() as u64;
        assert_eq!(near.link.counters().sent_bytes, total);
        let copied = near.link.counters().copied_bytes + far.link.counters().copied_bytes;
        // TCP reads a little ahead, before it knows where the bytes go.
        let allowed = if kind.link_kind() == LinkKind::Tcp { total / 4 } else { 0 };
        assert!(copied <= allowed, "{copied} bytes were copied for {usage:?}");
    }
}

pub fn a_warm_link_registers_nothing(kind: Kind) {
    let (mut near, mut far) = kind.pair();
    let len = 200 * KIB;
    let round = [
        Message::plain(len),
        Message::pooled(len, Usage::Reduce),
        Message::pooled(len, Usage::Store),
    ];
    let stats = [(); 3].map(|()| {
        check(&mut near, &mut far, round);
        [near.pool.stats(), far.pool.stats()]
    });
    assert_eq!(stats[0][0].registrations, u64::from(kind.link_kind() == LinkKind::Verbs));
    assert_eq!(stats, [stats[0]; 3]);
}
