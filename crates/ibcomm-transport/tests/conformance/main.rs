//! One suite for every link, derived from the contract of [`ibcomm_transport::Link`].

mod delivery;
mod end;
mod endings;
mod pair;
#[cfg(feature = "verbs")]
mod verbs_only;
mod waiting;
mod zero_copy;

/// Makes a test of each case for each kind of link.
macro_rules! suite {
    ($($module:ident::$case:ident,)*) => {
        suite!(shm, Shm, $($module::$case,)*);
        suite!(shm_without_cross_memory_reads, ShmWithoutCrossMemoryReads, $($module::$case,)*);
        suite!(tcp, Tcp, $($module::$case,)*);
        #[cfg(feature = "verbs")]
        suite!(verbs, Verbs, $($module::$case,)*);
    };
    ($name:ident, $kind:ident, $($module:ident::$case:ident,)*) => {
        mod $name {
            $(#[test]
            fn $case() {
                let kind = crate::pair::Kind::$kind;
                if kind.is_available() {
                    crate::$module::$case(kind);
                }
            })*
        }
    };
}

suite! {
    delivery::a_new_link_is_idle,
    delivery::messages_keep_their_order_and_stamps,
    delivery::empty_messages_arrive,
    delivery::every_small_length_arrives,
    delivery::lengths_around_slot_borders_arrive,
    delivery::every_way_to_send_meets_every_way_to_take,
    delivery::a_message_can_be_taken_in_parts,
    delivery::both_directions_flow_at_once,
    delivery::random_traffic_arrives,
    waiting::a_send_that_may_not_lend_needs_no_receiver,
    waiting::a_full_link_holds_the_sender_back,
    waiting::an_idle_link_lets_its_end_sleep,
    waiting::a_message_wakes_the_receiver,
    waiting::room_and_returned_loans_wake_the_sender,
    waiting::ends_on_two_threads_keep_each_other_going,
    endings::what_was_flushed_outlives_the_sender,
    endings::a_peer_that_leaves_wakes_a_sleeper,
    endings::a_blocked_sender_learns_that_the_receiver_left,
    endings::a_receiver_that_leaves_with_everything_fails_nobody,
    endings::a_revoked_loan_is_never_confirmed,
    endings::a_revoked_link_leaves_its_targets_alone,
    zero_copy::counters_count_what_was_sent,
    zero_copy::pool_memory_is_not_copied,
    zero_copy::a_warm_link_registers_nothing,
}
