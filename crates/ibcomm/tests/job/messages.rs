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
