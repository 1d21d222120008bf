//! Start-up: two gathers, first of who each rank is, then of where it listens.
//!
//! A rank that cannot go on sends its error in place of its record, so that all fail alike.

mod adapter;
mod files;
#[cfg(any(test, feature = "_fuzz"))]
mod fuzz;
mod listen;
mod record;
mod roster;
mod split;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ibcomm_bootstrap::internal::{HostId, Preferences, host_name, interfaces};
use ibcomm_bootstrap::{Bootstrap, Token, WaitHook};
use ibcomm_collectives::Collective;
use ibcomm_pool::Pool;
use ibcomm_transport::LinkKind;
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_getaffinity};

pub(crate) use self::adapter::Adapter;
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) use self::fuzz::{fuzz, seeds};
pub(crate) use self::listen::{Listeners, unix_address};
use self::record::{Hello, Record, check_agreement, decode_all, encode};
pub(crate) use self::roster::Roster;
use self::roster::{Endpoints, Identity};
pub(crate) use self::split::Card;
use crate::engine::out_of_order;
use crate::settings::{DEFAULT_TIMEOUT, Settings};
use crate::{Error, Result};

/// How long a rank that already knows that it will fail waits to tell the others.
const PATIENCE_WHEN_FAILING: Duration = Duration::from_secs(5);

/// What a rank knows about its job. It never changes.
pub(crate) struct Job {
    pub(crate) rank: usize,
    pub(crate) roster: Roster,
    pub(crate) settings: Settings,
    /// The secret of this communicator alone.
    pub(crate) token: Token,
    pub(crate) pool: Pool,
    pub(crate) adapter: Option<Arc<Adapter>>,
    /// Whether this host has more ranks than they have CPUs, in the first communicator of the family.
    pub(crate) is_crowded: bool,
}

impl Job {
    pub(crate) fn size(&self) -> usize {
        self.roster.size()
    }

    pub(crate) fn link_to(&self, peer: usize) -> Option<LinkKind> {
        (peer != self.rank && peer < self.size()).then(|| self.roster.link(self.rank, peer))?
    }
}

/// A rank that has joined its job, and has yet to accept a connection.
pub(crate) struct Member {
    pub(crate) job: Job,
    pub(crate) listeners: Listeners,
}

struct Meeting<'a> {
    bootstrap: &'a mut dyn Bootstrap,
    hooks: &'a mut [WaitHook],
    timeout: Option<Duration>,
}

impl Meeting<'_> {
    fn gather<T: Record>(&mut self, mine: Result<T>) -> Result<Vec<T>> {
        let patience = mine.is_err().then_some(PATIENCE_WHEN_FAILING);
        let (limit, record) = (self.timeout.into_iter().chain(patience).min(), encode(&mine)?);
        let mut waiting = || self.hooks.iter_mut().for_each(|hook| hook());
        let records = self.bootstrap.allgather(
            &record,
            limit.map(|limit| Instant::now() + limit),
            &mut waiting,
        );
        mine?;
        let size = self.bootstrap.size();
        let records = records.map_err(|error| match self.bootstrap.culprit() {
            Some(rank) if rank < size => Error::from(error).blaming(rank),
            _ => Error::from(error),
        })?;
        if records.len() != size || records.get(self.bootstrap.rank()) != Some(&record) {
            return Err(Error::invalid(
                "the bootstrap did not return one record per rank, in rank order",
            ));
        }
        decode_all(&records)
    }
}

pub(crate) fn join(
    bootstrap: &mut dyn Bootstrap,
    settings: Result<Settings>,
    hooks: &mut [WaitHook],
) -> Result<Member> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    if let Ok(Settings { liveness, interface, .. }) = &settings {
        bootstrap.prefer(Preferences { liveness: *liveness, interfaces: interface.clone() });
    }
    let timeout = settings.as_ref().map_or(Some(DEFAULT_TIMEOUT), |settings| settings.timeout);
    let mut meeting = Meeting { bootstrap, hooks, timeout };

    let hello = settings.as_ref().map_err(Error::clone).and_then(|settings| {
        files::check_room(size)?;
        introduce(settings)
    });
    let hellos = meeting.gather(hello)?;
    let settings = settings?;
    check_agreement(&hellos)?;
    let token =
        meeting.bootstrap.token().unwrap_or_else(|| Token::new("")).derive(&hellos[0].nonce);
    let identities: Vec<Identity> = hellos.into_iter().map(|hello| hello.identity).collect();

    let resources = (|| -> Result<_> {
        // Again, since the bootstrap has taken some.
        files::check_room(size)?;
        let adapter = Adapter::open_if_needed(rank, &identities, &settings)?;
        let listeners =
            Listeners::bind(rank, &identities, &settings, meeting.bootstrap.local_address())?;
        Ok((make_pool(&settings, adapter.as_ref())?, adapter, listeners))
    })();
    let endpoints = meeting.gather(resources.as_ref().map_err(Error::clone).map(
        |(_, adapter, listeners)| Endpoints {
            unix: listeners.unix_name,
            tcp: listeners.tcp_address,
            fabric: adapter.as_ref().map(Adapter::fabric),
            rail: adapter.as_ref().map(Adapter::name),
        },
    ))?;
    let (pool, adapter, listeners) = resources?;

    let roster = Roster::new(identities.into_iter().map(Arc::new).collect(), endpoints)?;
    if let Some(forced) = settings.plans.forced.filter(|_| settings.plans.reproducible)
        && !forced.folds_in_rank_order(Collective::Allreduce, &roster.layout().0)
    {
        return Err(out_of_order(forced));
    }
    // PyTorch's groups and an MPI's communicators start on their own, and see only their own ranks.
    static IS_CROWDED: AtomicBool = AtomicBool::new(false);
    IS_CROWDED.fetch_or(roster.is_crowded(rank), Relaxed);
    let (is_crowded, adapter) = (IS_CROWDED.load(Relaxed), adapter.map(Arc::new));
    let job = Job { rank, roster, settings, token, pool, adapter, is_crowded };
    let over_tcp = |peer| job.link_to(peer) == Some(LinkKind::Tcp);
    if job.adapter.is_some()
        && let Some(peer) = (0..job.size()).find(|&peer| over_tcp(peer))
    {
        tracing::warn!(
            "{} has no verbs port on this rank's fabric: falling back to TCP",
            job.roster.name(peer)
        );
    }
    Ok(Member { job, listeners })
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Up to 256 bytes come whole, but a signal may end the wait for entropy just after boot.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|why| Error::transport(format_args!("could not get random bytes: {why}")))?;
    Ok(bytes)
}

fn introduce(settings: &Settings) -> Result<Hello> {
    let failed = |what: &str, why| {
        Error::transport(format_args!("could not find this host's {what}: {why}"))
    };
    let mut interfaces = interfaces().map_err(|why| failed("network interfaces", why))?;
    interfaces.retain(|interface| settings.interface.allows(&interface.name, None));
    let mut cpus = Vec::new();
    if let Ok(allowed) = sched_getaffinity(None) {
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
            cpus.resize(cpu / 64 + 1, 0);
            cpus[cpu / 64] |= 1 << (cpu % 64);
        }
    }
    let identity = Identity {
        host: HostId::current().map_err(|why| failed("identity", why))?,
        host_name: host_name(),
        cpus,
        interfaces,
        allows_shm: settings.allows(LinkKind::Shm),
        allows_tcp: settings.allows(LinkKind::Tcp),
    };
    Ok(Hello { identity, shared_settings: settings.shared(), nonce: random()? })
}

fn make_pool(settings: &Settings, adapter: Option<&Adapter>) -> Result<Pool> {
    let mut pool = Pool::builder();
    if let Some(limit) = settings.pool_limit {
        pool = pool.limit(limit);
    }
    if let Some(adapter) = adapter {
        pool = pool.registrar(adapter.registrar());
    }
    let pool = pool.build()?;
    pool.reserve(settings.pool_pre_alloc).map_err(Error::from).map_err(|error| {
        Error::new(error.kind(), format_args!("IBCOMM_MEMORY_POOL_PRE_ALLOC: {error}"))
    })?;
    Ok(pool)
}
