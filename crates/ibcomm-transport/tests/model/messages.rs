//! Cells, slots, credits and the doorbell.

use crate::layout::Carrier;
use crate::ring::{Current, Ring};
use crate::system::LINE;
use crate::{LinkError, Stamp, Wait, check};

fn stamp(number: usize) -> Stamp {
    Stamp([1, 2, 3].map(|word| 10 * number as u64 + word))
}

fn payload(number: usize, len: usize) -> Vec<u8> {
    vec![number as u8 + 1; len]
}

fn send(ring: &mut Ring, wait: Wait, lens: &[usize]) {
    for (number, &len) in lens.iter().enumerate() {
        let bytes = payload(number, len);
        // SAFETY: `bytes` has that length.
        let attempt =
            |ring: &mut Ring| unsafe { ring.send_copy(stamp(number), bytes.as_ptr(), len) };
        assert_eq!(wait.until(ring, attempt).unwrap(), len);
    }
}

fn receive(ring: &mut Ring, wait: Wait, lens: &[usize]) {
    for (number, &len) in lens.iter().enumerate() {
        let Current { incoming, carrier, place } = wait.until(ring, Ring::receive).unwrap();
        assert_eq!((incoming.stamp, incoming.len), (stamp(number), len));
        let bytes = if carrier == Carrier::Inline {
            // SAFETY: the link reads these words as plain memory, and loom checks that it may.
            let words = ring.incoming_cell().words.iter().map(|word| unsafe { word.unsync_load() });
            words.flat_map(u64::to_ne_bytes).take(len).collect()
        } else {
            ring.shared.read_slot(place as usize, len)
        };
        assert_eq!(bytes, payload(number, len));
        ring.consume(len).unwrap();
    }
}

fn check_delivery(sender: Wait, receiver: Wait, lens: &'static [usize]) {
    check(move |ring, ()| send(ring, sender, lens), move |ring, ()| receive(ring, receiver, lens));
}

#[test]
fn tiny_payloads_arrive_whole_as_the_cells_wrap() {
    check_delivery(Wait::Spin, Wait::Spin, &[32, 0, 9]);
}

/// The third slot does not fit before the ring's end, and needs both earlier ones back.
#[test]
fn a_slot_is_reused_only_after_its_credit() {
    check_delivery(Wait::Spin, Wait::Spin, &[33, 2 * LINE, 2 * LINE]);
}

#[test]
fn a_cell_can_hold_a_payload_and_then_point_to_one() {
    check_delivery(Wait::Spin, Wait::Spin, &[8, LINE, LINE, 8]);
}

#[test]
fn every_message_wakes_a_sleeping_receiver() {
    check_delivery(Wait::Spin, Wait::Sleep, &[8, LINE]);
}

#[test]
fn every_credit_wakes_a_sleeping_sender() {
    check_delivery(Wait::Sleep, Wait::Spin, &[33, 2 * LINE, 2 * LINE]);
}

#[test]
fn two_ends_that_sleep_in_turn_keep_each_other_going() {
    check(
        |ring, ()| {
            send(ring, Wait::Sleep, &[8]);
            receive(ring, Wait::Sleep, &[16]);
        },
        |ring, ()| {
            receive(ring, Wait::Sleep, &[8]);
            send(ring, Wait::Sleep, &[16]);
        },
    );
}

#[test]
fn what_was_sent_arrives_before_the_hang_up() {
    check(
        |ring, ()| {
            send(ring, Wait::Sleep, &[LINE]);
            ring.revoke();
        },
        |ring, ()| {
            receive(ring, Wait::Sleep, &[LINE]);
            assert!(matches!(Wait::Sleep.until(ring, Ring::receive), Err(LinkError::Disconnected)));
        },
    );
}
