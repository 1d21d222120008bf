//! What a rank can vouch for about its neighbours: who is silent, and who has surely exited.
//!
//! Silence is counted in this rank's own ticks, so a job that is suspended as a whole survives.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

const TICKS_PER_LIVENESS: u32 = 8;
/// After this long out of touch, a rank reckons with having been voted out.
const TICKS_PER_LAPSE: u32 = TICKS_PER_LIVENESS / 2;
/// Whatever the limit, a lapse must show long before TCP gives up on a rank that is alive.
const LONGEST_PERIOD: Duration = Duration::from_secs(10);

/// How the connection to a neighbour ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// After all that the neighbour had sent.
    Closed,
    /// The neighbour is gone, but its last words may have been lost.
    Reset,
    /// The network gave up, and the neighbour may be alive.
    Lost,
}

#[derive(Default)]
struct Contact {
    has_spoken: bool,
    silent_ticks: u32,
    /// The ticks until its last lapse is forgotten.
    doubt: u32,
}

pub(super) struct Contacts {
    period: Duration,
    liveness: Option<Duration>,
    last_tick: Instant,
    /// The ticks until the last time that this rank did not run is forgotten.
    own_doubt: u32,
    /// The neighbours that are not known to be gone.
    open: BTreeMap<usize, Contact>,
    exited: Vec<usize>,
}

impl Contacts {
    /// A rank's neighbours are those at distances 1, 2, 4, … on either side. That is about
    /// 2 log₂ p, and news reaches every rank in log₂ p hops, around any few that are dead.
    pub(super) fn new(rank: usize, size: usize, liveness: Option<Duration>) -> Self {
        let distances = (0..size.next_power_of_two().ilog2()).map(|power| 1 << power);
        let neighbours = distances.flat_map(|d| [(rank + d) % size, (rank + size - d) % size]);
        Self {
            period: liveness
                .map_or(LONGEST_PERIOD, |it| LONGEST_PERIOD.min(it / TICKS_PER_LIVENESS)),
            liveness,
            last_tick: Instant::now(),
            own_doubt: 0,
            open: neighbours.map(|peer| (peer, Contact::default())).collect(),
            exited: Vec::new(),
        }
    }

    /// How often to [`tick`](Self::tick), and to send a heartbeat.
    pub(super) fn period(&self) -> Duration {
        self.period
    }

    pub(super) fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.open.keys().copied()
    }

    /// Nobody votes while the communicator works, so old lapses are forgotten until it `has_failed`.
    pub(super) fn tick(&mut self, has_failed: bool) {
        let age = |doubt: u32, is_lapsing| match is_lapsing {
            true => TICKS_PER_LIVENESS,
            false => doubt.saturating_sub(u32::from(!has_failed)),
        };
        self.own_doubt = age(self.own_doubt, self.is_overdue());
        self.last_tick = Instant::now();
        for contact in self.open.values_mut() {
            contact.silent_ticks = contact.silent_ticks.saturating_add(1);
            contact.doubt = age(contact.doubt, contact.silent_ticks >= TICKS_PER_LAPSE);
        }
    }

    fn is_overdue(&self) -> bool {
        self.last_tick.elapsed() >= self.period * TICKS_PER_LAPSE
    }

    fn has_stalled(&self) -> bool {
        self.own_doubt > 0 || self.is_overdue()
    }

    pub(super) fn hear(&mut self, peer: usize) {
        if let Some(contact) = self.open.get_mut(&peer) {
            (contact.has_spoken, contact.silent_ticks) = (true, 0);
        }
    }

    /// A neighbour has exited for sure only if this rank has heard every vote of it that matters.
    /// Its first words are its votes. A vote that leaves this rank out comes only after a lapse.
    pub(super) fn end(&mut self, peer: usize, ending: Ending) {
        let Some(contact) = self.open.get(&peer) else { return };
        let is_in_touch = contact.doubt == 0 && !self.has_stalled();
        if ending == Ending::Closed && contact.has_spoken || ending != Ending::Lost && is_in_touch {
            self.exited.extend(contact.has_spoken.then_some(peer));
            self.open.remove(&peer);
        }
    }

    pub(super) fn exited(&self) -> impl Iterator<Item = usize> {
        self.exited.iter().copied()
    }

    pub(super) fn silent(&self) -> impl Iterator<Item = usize> {
        self.neighbours().filter(|&peer| self.is_silent(peer))
    }

    pub(super) fn is_silent(&self, peer: usize) -> bool {
        // The first tick may have come right after the neighbour spoke.
        let ticks =
            self.open.get(&peer).map_or(0, |contact| contact.silent_ticks.saturating_sub(1));
        let limit = |liveness: Duration| liveness / TICKS_PER_LIVENESS * TICKS_PER_LIVENESS;
        self.liveness.is_some_and(|liveness| self.period * ticks >= limit(liveness))
    }

    /// Whether `peer` is still worth a heartbeat. A stopped rank's socket must keep room for votes.
    pub(super) fn is_heeding(&self, peer: usize) -> bool {
        self.open.get(&peer).is_some_and(|contact| contact.silent_ticks <= 2 * TICKS_PER_LIVENESS)
    }

    /// Whether other ranks may have taken this one for lost.
    pub(super) fn has_lapsed(&self) -> bool {
        self.has_stalled() || self.open.values().any(|contact| contact.doubt > 0)
    }
}
