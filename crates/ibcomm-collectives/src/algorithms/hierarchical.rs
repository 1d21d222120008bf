//! A reduce-scatter within each host, an allreduce of each share across hosts, and an allgather
//! within each host.
//!
//! The array has as many shares as the largest host has ranks, and each share a block for each
//! host. Every host deals the shares out to its seats, so a smaller one's ranks carry several.

use std::ops::Range;

use super::circulant::Circulant;
use super::direct::Clique;
use super::ring::Ring;
use super::team::{Member, Phases, Team};
use crate::{Layout, Place, Plan};

/// Up to here a ring takes at most two more rounds than a circulant, and each link has one sender.
pub(crate) const MOST_HOSTS_IN_A_RING: usize = 4;

/// The allreduce on at least two hosts.
pub(super) fn allreduce(rank: usize, layout: &Layout) -> Plan {
    let (hosts, shares) = (layout.hosts(), layout.most_on_a_host());
    let (host, seat) = layout.seat_of(rank);
    let local = Clique { ranks: &layout.seats()[host], position: seat };
    let seats = local.ranks.len();
    let shares_of =
        |seat: usize| (seat * shares).div_ceil(seats)..((seat + 1) * shares).div_ceil(seats);
    let is_ring = hosts <= MOST_HOSTS_IN_A_RING;

    // A ring's blocks cross the host one by one, in the order in which the ring takes or yields
    // them. It then works on each while the next is made, and windows follow without a gap.
    let turns = if is_ring { shares.div_ceil(seats) * hosts } else { 1 };
    let piece = |seat: usize, turn: usize, first_behind: usize| -> Range<usize> {
        let mut owned = shares_of(seat);
        if !is_ring {
            return owned.start * hosts..owned.end * hosts;
        }
        let offset = (host + hosts - (first_behind + turn) % hosts) % hosts;
        let block = owned.nth(turn / hosts).map(|share| share * hosts + offset);
        block.map_or(0..0, |block| block..block + 1)
    };

    let mut plan = Plan::new(shares * hosts);
    for turn in (0..turns).filter(|_| seats > 1) {
        local.reduce_scatter(&mut plan, |seat| piece(seat, turn, 1), Place::Partial);
    }
    for share in shares_of(seat) {
        let owner = |seats: &Vec<usize>| Member {
            rank: seats[share * seats.len() / shares],
            holds: if seats.len() > 1 { Place::Partial } else { Place::Input },
        };
        let owners: Vec<Member> = layout.seats().iter().map(owner).collect();
        let across = if is_ring { Ring::allreduce } else { Circulant::allreduce };
        across(&mut plan, &Team::new(&owners, host, share * hosts));
    }
    for turn in 0..turns {
        local.allgather(&mut plan, |seat| piece(seat, turn, 0), Place::Output);
    }
    plan
}
