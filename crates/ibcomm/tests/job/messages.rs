//! Point-to-point messages beside collectives.

use ibcomm::{Communicator, ErrorKind, Op};

use crate::harness::{Job, assert_fails};

#[test]
fn unreceived_messages_do_not_hold_up_collectives() {
    for link in ["shm", "tcp"] {
        Job::of(2).set("IBCOMM_TRANSPORT", link).run(|comm| {
            let peer = 1 - comm.rank();
            for number in 0..4_u32 {
                comm.send(&[number; 4096], peer).unwrap();
            }
            let mut total = vec![1_u32; 100_000];
            comm.allreduce_in_place(&mut total, Op::Sum).unwrap();
            assert!(total.iter().all(|&total| total == 2));
            for number in 0..4 {
                let mut message = [9_u32; 4096];
                comm.recv(&mut message, peer).unwrap();
                assert_eq!(message, [number; 4096]);
            }
        });
    }
}

#[test]
fn a_message_outlives_its_sender() {
    for link in ["shm", "tcp"] {
        Job::of(2).set("IBCOMM_TRANSPORT", link).run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            if rank == 0 {
                comm.send(&[7_u8; 100], 1).unwrap();
                drop(comm);
                return crate::harness::signal("gone");
            }
            crate::harness::await_signal("gone");
            let mut message = [0_u8; 100];
            comm.recv(&mut message, 0).unwrap();
            assert_eq!(message, [7; 100]);
            assert_fails(comm.recv(&mut message, 0), ErrorKind::PeerClosed, &["rank 0", "closed"]);
        });
    }
}

#[test]
fn a_receive_of_another_length_or_type_is_an_error() {
    fn check<T: bytemuck::Pod>(room: &mut [T], expected: &str) {
        Job::of(2).run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            let outcome = if rank == 0 { comm.send(&[1_i32; 5], 1) } else { comm.recv(room, 0) };
            assert!(rank == 0 || outcome.is_err());
            let outcome = outcome.and_then(|()| comm.close());
            assert_fails(outcome, ErrorKind::Mismatch, &["5 i32", expected]);
        });
    }
    check(&mut [0_i32; 4], "4 i32");
    check(&mut [0_i32; 6], "6 i32");
    check(&mut [0_f32; 5], "5 f32");
}

#[test]
fn tags_are_matched_in_any_order_and_each_keeps_its_own() {
    let len = |number: usize| [0, 1, 3000, 9000, 40_000][number % 5];
    for link in ["shm", "tcp"] {
        Job::of(2).set("IBCOMM_TRANSPORT", link).run(|comm| {
            // Far more than the receiver may keep, to itself and to the other rank.
            for peer in [comm.rank(), 1 - comm.rank()] {
                let sends = (0..300).map(|number| {
                    comm.start_send_tagged(
                        vec![number as u32; len(number)],
                        peer,
                        number as u32 % 3,
                    )
                });
                let sends: Vec<_> = sends.collect();
                for tag in [2, 0, 1] {
                    for number in (tag..300).step_by(3) {
                        let mut message = vec![u32::MAX; len(number)];
                        comm.recv_tagged(&mut message, peer, tag as u32).unwrap();
                        assert!(message.iter().all(|&value| value == number as u32));
                    }
                }
                assert!(sends.into_iter().all(|send| send.unwrap().wait().is_ok()));
            }
        });
    }
}

#[test]
fn a_receiver_keeps_only_so_much_that_it_has_not_asked_for() {
    Job::of(2).run(|comm| {
        if comm.rank() == 0 {
            let sends: Vec<_> = (0..500).map(|_| comm.start_send(vec![1_u8; 30_000], 1)).collect();
            comm.send_tagged(&[1], 1, 1).unwrap();
            return assert!(sends.into_iter().all(|send| send.unwrap().wait().is_ok()));
        }
        let before = crate::resources::live_bytes();
        comm.recv_tagged(&mut [0], 0, 1).unwrap();
        assert!(crate::resources::live_bytes() < before + (1 << 20));
        (0..500).for_each(|_| comm.recv(&mut [0_u8; 30_000], 0).unwrap());
    });
}

#[test]
fn a_stream_of_short_messages_never_waits_for_credit_that_is_due() {
    Job::of(2).run(|comm| {
        let peer = 1 - comm.rank();
        for number in 0..200_u8 {
            let mut message = [0; 20_000];
            comm.send(&[number; 20_000], peer).unwrap();
            comm.recv(&mut message, peer).unwrap();
            assert_eq!(message, [number; 20_000]);
        }
    });
}

#[test]
fn credit_is_found_behind_a_message_that_is_not_wanted_yet() {
    Job::of(2).run(|comm| {
        if comm.rank() == 1 {
            comm.send_tagged(&[9], 0, 9).unwrap();
        }
        for number in 0..100_u8 {
            let mut message = [number; 8000];
            if comm.rank() == 0 {
                comm.send(&message, 1).unwrap();
            }
            comm.barrier().unwrap();
            if comm.rank() == 1 {
                comm.recv(&mut message, 0).unwrap();
            }
            assert_eq!(message, [number; 8000]);
        }
        if comm.rank() == 0 {
            comm.recv_tagged(&mut [0], 1, 9).unwrap();
        }
    });
}

#[test]
fn a_message_that_can_never_be_matched_is_an_error() {
    Job::of(1).run_bare(|_| {
        let mut comm = Communicator::from_env().unwrap();
        assert_fails(comm.recv(&mut [0], 0), ErrorKind::InvalidArgument, &["receive", "itself"]);
    });
    for sends in [false, true] {
        Job::of(2).run_bare(|rank| {
            let (mut comm, data) = (Communicator::from_env().unwrap(), vec![0; 100_000]);
            drop(if sends {
                comm.start_send(data, 1 - rank)
            } else {
                comm.start_recv(data, 1 - rank)
            });
            assert_fails(comm.close(), ErrorKind::PeerClosed, &["100000 i32"]);
        });
    }
}
