//! Who is in the job, and which link each pair takes. Every rank has the same roster.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use ibcomm_bootstrap::internal::{HostId, Interface};
use ibcomm_collectives::Layout;
use ibcomm_collectives::internal::{CostModel, Network};
use ibcomm_transport::LinkKind;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(super) host: HostId,
    pub(super) host_name: String,
    /// The CPUs that the rank may run on, one bit each.
    pub(super) cpus: Vec<u64>,
    pub(super) interfaces: Vec<Interface>,
    pub(super) allows_shm: bool,
    pub(super) allows_tcp: bool,
}

impl Identity {
    pub(super) fn cpus(&self) -> impl Iterator<Item = usize> {
        (0..self.cpus.len() * 64).filter(|cpu| self.cpus[cpu / 64] >> (cpu % 64) & 1 == 1)
    }

    pub(super) fn shares_memory_with(&self, other: &Self) -> bool {
        self.host == other.host && self.allows_shm && other.allows_shm
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Endpoints {
    /// Names an abstract Unix socket.
    pub(crate) unix: u128,
    pub(crate) tcp: Option<SocketAddr>,
    /// Equal for verbs ports that can reach each other.
    pub(super) fabric: Option<Vec<u8>>,
    /// The name of the verbs port.
    pub(super) rail: Option<String>,
}

pub(crate) struct Roster {
    pub(super) identities: Vec<Arc<Identity>>,
    endpoints: Vec<Endpoints>,
    /// The slowest link that any pair takes: within a host, and between two.
    networks: [Network; 2],
}

impl Roster {
    pub(super) fn new(identities: Vec<Arc<Identity>>, endpoints: Vec<Endpoints>) -> Result<Self> {
        let mut roster = Self { identities, endpoints, networks: [Network::SharedMemory; 2] };
        let (samples, mut slowest) = (roster.samples(), LinkKind::Shm);
        for (index, &a) in samples.iter().enumerate() {
            for &b in &samples[..index] {
                slowest = slowest.max(roster.link(a, b).ok_or_else(|| roster.no_link(b, a))?);
            }
        }
        let all_share_memory = roster.identities.iter().all(|identity| identity.allows_shm);
        let local = if all_share_memory { LinkKind::Shm } else { slowest };
        roster.networks = [local, slowest].map(|link| match link {
            LinkKind::Shm => Network::SharedMemory,
            LinkKind::Verbs => Network::Verbs,
            _ => Network::Tcp,
        });
        Ok(roster)
    }

    /// Where the ranks are, and what their links cost.
    pub(crate) fn layout(&self) -> (Arc<Layout>, CostModel) {
        let names: BTreeSet<_> = self.endpoints.iter().map(|endpoints| &endpoints.rail).collect();
        let (rails, mut hosts) = (Vec::from_iter(names), HashMap::new());
        let places = self.identities.iter().zip(&self.endpoints).map(|(identity, endpoints)| {
            let next = hosts.len();
            let host = *hosts.entry(identity.host).or_insert(next);
            (host, rails.partition_point(|&name| *name < endpoints.rail))
        });
        let layout = Arc::new(Layout::new(places));
        (layout.clone(), CostModel::new(layout, self.networks[0], self.networks[1]))
    }

    /// A few ranks whose pairs include the worst of all pairs: for each set of abilities, its first
    /// rank, and a second that is on another host if there is one.
    fn samples(&self) -> Vec<usize> {
        let mut classes = HashMap::new();
        for (rank, (identity, endpoints)) in self.identities.iter().zip(&self.endpoints).enumerate()
        {
            let abilities = (identity.allows_shm, identity.allows_tcp, &endpoints.fabric);
            let [first, second] = classes.entry(abilities).or_insert([rank; 2]);
            if self.same_host(*first, *second) {
                *second = rank;
            }
        }
        let mut samples: Vec<usize> = classes.into_values().flatten().collect();
        samples.sort_unstable();
        samples.dedup();
        samples
    }

    fn no_link(&self, a: usize, b: usize) -> Error {
        let why = match (&self.endpoints[a].fabric, &self.endpoints[b].fabric) {
            (Some(_), Some(_)) => {
                "their verbs ports are on different fabrics (see IBCOMM_HCA), and"
            }
            _ if self.same_host(a, b) => "they are on one host, but",
            _ => "they are on different hosts, and",
        };
        let (a, b) = (self.name(a), self.name(b));
        Error::transport(format_args!(
            "{a} and {b} have no link in common: {why} IBCOMM_TRANSPORT allows no other"
        ))
    }

    pub(crate) fn size(&self) -> usize {
        self.identities.len()
    }

    /// The best link that two ranks share.
    pub(crate) fn link(&self, a: usize, b: usize) -> Option<LinkKind> {
        let fabrics = (&self.endpoints[a].fabric, &self.endpoints[b].fabric);
        let (a, b) = (&self.identities[a], &self.identities[b]);
        if a.shares_memory_with(b) {
            Some(LinkKind::Shm)
        } else if fabrics.0.is_some() && fabrics.0 == fabrics.1 {
            Some(LinkKind::Verbs)
        } else {
            (a.allows_tcp && b.allows_tcp).then_some(LinkKind::Tcp)
        }
    }

    pub(crate) fn endpoints(&self, rank: usize) -> &Endpoints {
        &self.endpoints[rank]
    }

    pub(crate) fn same_host(&self, a: usize, b: usize) -> bool {
        self.identities[a].host == self.identities[b].host
    }

    /// The ranks on `rank`'s host, itself included.
    pub(crate) fn local_ranks(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(move |&other| self.same_host(rank, other))
    }

    pub(crate) fn local_rank(&self, rank: usize) -> usize {
        self.local_ranks(rank).take_while(|&other| other < rank).count()
    }

    /// Whether `rank`'s host has more ranks than they have CPUs.
    pub(crate) fn is_crowded(&self, rank: usize) -> bool {
        let cpus: HashSet<usize> =
            self.local_ranks(rank).flat_map(|rank| self.identities[rank].cpus()).collect();
        self.local_ranks(rank).count() > cpus.len()
    }

    /// How messages name a rank.
    pub(crate) fn name(&self, rank: usize) -> String {
        format!("rank {rank} (on {})", self.identities[rank].host_name)
    }
}
