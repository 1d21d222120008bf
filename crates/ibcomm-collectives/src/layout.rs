//! Where the ranks are: on which host, and on which of its rails.

use std::collections::HashMap;
use std::sync::OnceLock;

use crate::tour;

/// The host and the rail of every rank.
///
/// A rail is one network adapter of a host. Adapters with the same number on different hosts are
/// taken to be nearest to each other. Hosts are ordered by their lowest rank, and a host's ranks
/// are *seated* by rail and then by rank, so that equal seats of like hosts share a rail.
///
/// ```
/// use ibcomm_collectives::Layout;
///
/// // Four ranks, dealt out to two hosts with two rails each.
/// let layout = Layout::new([(0, 0), (1, 0), (0, 1), (1, 1)]);
/// assert_eq!((layout.ranks(), layout.hosts()), (4, 2));
/// ```
#[derive(Clone, Debug)]
pub struct Layout {
    /// By host, the ranks in their seats.
    hosts: Vec<Vec<usize>>,
    /// By rank.
    rails: Vec<usize>,
    ring: OnceLock<Vec<usize>>,
}

impl Layout {
    /// From each rank's host and rail, in rank order. Any numbers will do as names.
    pub fn new(places: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let (mut hosts, mut rails) = (Vec::<Vec<usize>>::new(), Vec::new());
        let mut indices = HashMap::new();
        for (rank, (host, rail)) in places.into_iter().enumerate() {
            let index = *indices.entry(host).or_insert(hosts.len());
            hosts.resize_with(indices.len(), Vec::new);
            hosts[index].push(rank);
            rails.push(rail);
        }
        for seats in &mut hosts {
            seats.sort_by_key(|&rank| rails[rank]);
        }
        Self { hosts, rails, ring: OnceLock::new() }
    }

    /// All ranks on one host.
    pub fn one_host(ranks: usize) -> Self {
        Self::uniform(1, ranks, 1)
    }

    /// Like hosts that are filled one after the other, with neighbouring ranks sharing a rail.
    pub fn uniform(hosts: usize, ranks_per_host: usize, rails: usize) -> Self {
        let rail = |seat: usize| seat * rails.min(ranks_per_host) / ranks_per_host;
        Self::new((0..hosts).flat_map(|host| (0..ranks_per_host).map(move |s| (host, rail(s)))))
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.rails.len()
    }

    /// The number of hosts.
    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    /// By host, the ranks in their seats.
    pub(crate) fn seats(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    /// The host of `rank`, and its seat there.
    pub(crate) fn seat_of(&self, rank: usize) -> (usize, usize) {
        let seat = |seats: &[usize]| seats.iter().position(|&seated| seated == rank);
        let mut hosts = self.hosts.iter().enumerate();
        hosts.find_map(|(host, seats)| Some((host, seat(seats)?))).expect("every rank has a seat")
    }

    /// The most ranks that any host has.
    pub(crate) fn most_on_a_host(&self) -> usize {
        self.hosts.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The most ranks that share any one adapter.
    pub(crate) fn most_on_a_rail(&self) -> usize {
        let same_rail = |&a: &usize, &b: &usize| self.rails[a] == self.rails[b];
        let groups = self.hosts.iter().flat_map(|seats| seats.chunk_by(same_rail));
        groups.map(<[usize]>::len).max().unwrap_or(0)
    }

    /// The ranks host by host, and seat by seat.
    pub(crate) fn host_order(&self) -> Vec<usize> {
        self.hosts.concat()
    }

    /// Host order, with hosts and seats turned so that `root` is first and each host's first rank
    /// has the root's seat.
    pub(crate) fn host_order_from(&self, root: usize) -> Vec<usize> {
        let (host, seat) = self.seat_of(root);
        turned(&self.hosts, host).flat_map(|seats| turned(seats, seat)).copied().collect()
    }

    /// The ranks host by host, changing rails between hosts as seldom as can be.
    pub(crate) fn ring_order(&self) -> &[usize] {
        self.ring.get_or_init(|| tour::through(&self.hosts, &self.rails))
    }
}

/// All of `items`, which is not empty, starting at `first` and wrapping round.
pub(crate) fn turned<T>(items: &[T], first: usize) -> impl Iterator<Item = &T> {
    let (before, after) = items.split_at(first % items.len());
    after.iter().chain(before)
}
