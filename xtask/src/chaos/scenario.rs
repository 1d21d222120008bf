//! One run, made from its seed.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::fault::{Fault, Link, Memory, name};
use crate::ranks::protocol::{Act, Role};

/// The limit that a fault must reach. No thread waits so long for a CPU, even on a busy machine.
const SHORT_LIMIT: Duration = Duration::from_secs(3);
/// Any other limit. A run that waits for it has been called a hang by then.
const LONG_LIMIT: Duration = Duration::from_secs(3600);
const HANG_LIMIT: Duration = Duration::from_secs(60);

/// What runs are drawn from. No list is empty, and some link suits each fault.
pub struct Menu {
    pub faults: Vec<Fault>,
    pub links: Vec<Link>,
    pub memories: Vec<Memory>,
    /// Whether the CPU is emulated, and so many times slower.
    pub is_emulated: bool,
}

/// When a stopped or overdue rank comes back, or a cut heals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Return {
    After(Duration),
    OnceOthersFailed,
    OnceOthersShrank,
    OnceOthersExited,
    Never,
}

pub struct Scenario {
    pub seed: u64,
    pub fault: Fault,
    pub link: Link,
    pub memory: Memory,
    /// Each rank's host. Rank 0 is on host 0.
    pub hosts: Vec<usize>,
    pub victim: usize,
    /// The rank that a twin claims.
    pub claimed: usize,
    /// The rank that is killed while the survivors shrink.
    pub second_victim: Option<usize>,
    pub comeback: Return,
    pub timeout: Duration,
    pub liveness: Duration,
    pub hang_limit: Duration,
    pub roles: Vec<Role>,
}

fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

/// Mostly far less than `most`, so that short phases are hit as well as long ones.
fn up_to(dice: &mut Rng, most: Duration) -> Duration {
    most.mul_f64(dice.f64()) / (1 << dice.u8(..7))
}

impl Scenario {
    /// Consecutive seeds go through all the faults. A menu of only this run's fault, link and
    /// memory gives the same run.
    pub fn new(seed: u64, menu: &Menu) -> Self {
        let weighted =
            (0..5).flat_map(|n| menu.faults.iter().filter(move |fault| n < fault.weight()));
        let faults: Vec<_> = weighted.copied().collect();
        let fault = faults[(seed % faults.len() as u64) as usize];
        let dice = &mut Rng::with_seed(seed);
        let choice = &mut dice.fork();
        let link = if fault.needs_hosts() { Link::Hosts } else { pick(choice, &menu.links) };
        // Opening a device costs more than all the rest of a run.
        let memory =
            if choice.u8(..5) == 0 { pick(choice, &menu.memories) } else { menu.memories[0] };

        let size = dice.usize(2..=if menu.is_emulated { 3 } else { 6 });
        let host_count = if link == Link::Hosts { dice.usize(2..=size.min(3)) } else { 1 };
        let mut hosts: Vec<_> = (0..size)
            .map(|rank| if rank < host_count { rank } else { dice.usize(..host_count) })
            .collect();
        dice.shuffle(&mut hosts[1..]);
        let victim = dice.usize(usize::from(fault == Fault::Twin)..size);
        let another = (victim + dice.usize(1..size)) % size;

        use Fault::*;
        let at_start_up = match fault {
            Settings | Absent | Twin => true,
            Exit | Kill | Panic | Orphan | Stop | Pause | Cut | Fork => dice.u8(..5) == 0,
            Late | Lossy | Strangers | Signals => dice.u8(..3) == 0,
            _ => false,
        };
        let shrinks = !at_start_up && !fault.is_harmless() && dice.u8(..3) > 0;
        let second_victim = (shrinks && size > 2 && dice.u8(..3) == 0).then_some(another);
        let comeback = match fault {
            Pause => Return::After(Duration::from_millis(dice.u64(20..1500))),
            Stop | Overdue if at_start_up => Return::OnceOthersFailed,
            Stop | Overdue => pick(
                dice,
                &[Return::OnceOthersFailed, Return::OnceOthersShrank, Return::OnceOthersExited],
            ),
            Cut if shrinks => pick(dice, &[Return::OnceOthersShrank, Return::Never]),
            _ => Return::Never,
        };

        let slowness = if menu.is_emulated { 4 } else { 1 + u32::from(memory != Memory::Host) };
        let limit = |is_reached| if is_reached { SHORT_LIMIT * slowness } else { LONG_LIMIT };
        // A rank that is lost before it has met rank 0 has only not arrived.
        let may_not_arrive = at_start_up && !fault.is_harmless() && fault != Settings;
        let timeout = limit(fault == Overdue || may_not_arrive);
        let outlasts_liveness = fault == Late && dice.u8(..3) == 0;
        let liveness = limit(matches!(fault, Stop | Cut) || outlasts_liveness);
        let lateness = Duration::from_millis(dice.u64(100..1500));
        let act = match fault {
            Leave => Some(Act::Leave),
            Exit => Some(Act::Exit),
            Kill => Some(Act::Kill),
            Panic => Some(Act::Panic),
            Abort => Some(Act::Abort),
            Orphan => Some(Act::Orphan),
            Stop | Pause => Some(Act::Stop),
            Late => {
                Some(Act::Sleep(if outlasts_liveness { liveness + lateness } else { lateness }))
            }
            Overdue => Some(Act::Stall),
            Cut | Lossy => Some(Act::Ask),
            Strangers => Some(Act::Strangers),
            Fork => Some(Act::Fork),
            Signals => Some(Act::Signals),
            _ => None,
        };

        let steps = dice.usize(6..20);
        let sizes = [4 << 10, 256 << 10, 1 << 20, 4 << 20];
        let most_bytes =
            pick(dice, &sizes[usize::from(fault == Scale)..if menu.is_emulated { 2 } else { 4 }]);
        let at = (!at_start_up).then(|| dice.usize(..steps));
        let all_act = fault == Strangers || (fault == Signals && dice.bool());
        let longest_delay = Duration::from_millis(if at_start_up { 60 } else { 30 }) * slowness;
        let (lingers, on_device) = (dice.bool(), pick(dice, &[victim, victim, another]));
        let role = |rank| Role {
            seed,
            steps,
            most_bytes,
            device: memory.device().filter(|_| rank == on_device || dice.u8(..4) == 0),
            at,
            slip: fault.slip(),
            is_victim: rank == victim,
            act: act.filter(|_| all_act || rank == victim).zip(Some(up_to(dice, longest_delay))),
            shrinks,
            dies_in_shrink: (second_victim == Some(rank)).then(|| {
                // A shrink lasts long only if it waits for a rank.
                let is_long = dice.u8(..3) == 0 && matches!(fault, Stop | Overdue | Cut);
                up_to(dice, if is_long { timeout.min(liveness) } else { longest_delay })
            }),
            lingers,
        };
        let roles = (0..size).map(role).collect();
        let (claimed, hang_limit) = (another, HANG_LIMIT * slowness);
        Self {
            seed,
            fault,
            link,
            memory,
            hosts,
            victim,
            claimed,
            second_victim,
            comeback,
            timeout,
            liveness,
            hang_limit,
            roles,
        }
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    pub fn is_at_start_up(&self) -> bool {
        self.roles[0].at.is_none()
    }

    pub fn shrinks(&self) -> bool {
        self.roles[0].shrinks
    }

    /// The victim with those who share its fate, or else all others.
    pub fn side(&self, of_victim: bool) -> Vec<usize> {
        let is_with_victim = |rank: usize| match self.fault {
            Fault::Cut => self.hosts[rank] == self.hosts[self.victim],
            _ => rank == self.victim,
        };
        (0..self.size()).filter(|&rank| is_with_victim(rank) == of_victim).collect()
    }

    /// The links from `rank` to the others.
    pub fn links(&self, rank: usize) -> Vec<&'static str> {
        let link = |peer: usize| match self.link {
            Link::Verbs => "verbs",
            Link::Shm | Link::Hosts if self.hosts[peer] == self.hosts[rank] => "shm",
            _ => "tcp",
        };
        (0..self.size()).filter(|&peer| peer != rank).map(link).collect()
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on rank {} of {}", name(self.fault), self.victim, self.size())?;
        match self.roles[0].at {
            Some(step) => write!(f, " at step {step}")?,
            None => write!(f, " at start-up")?,
        }
        match self.link {
            Link::Hosts => write!(f, ", on hosts {:?}", self.hosts)?,
            link => write!(f, ", over {}", name(link))?,
        }
        if self.memory != Memory::Host {
            write!(f, ", with {}", name(self.memory))?;
        }
        if self.fault == Fault::Twin {
            write!(f, "; it claims {}", self.claimed)?;
        }
        if self.comeback != Return::Never {
            write!(f, "; back {:?}", self.comeback)?;
        }
        match (self.shrinks(), self.second_victim) {
            (_, Some(second)) => write!(f, "; rank {second} is killed in the shrink"),
            (true, None) => write!(f, "; then a shrink"),
            (false, None) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::ValueEnum;

    use super::*;

    #[test]
    fn any_fifty_seeds_have_every_fault_and_each_run_can_be_repeated_alone() {
        let everything = Menu {
            faults: Fault::value_variants().to_vec(),
            links: Link::value_variants().to_vec(),
            memories: Memory::value_variants().to_vec(),
            is_emulated: false,
        };
        let runs: Vec<_> = (0..400).map(|seed| Scenario::new(seed, &everything)).collect();
        for runs in runs.windows(50) {
            let faults: BTreeSet<_> = runs.iter().map(|run| run.fault).collect();
            assert_eq!(faults.len(), everything.faults.len());
        }
        for run in runs {
            let (faults, links, memories) = (vec![run.fault], vec![run.link], vec![run.memory]);
            let again =
                Scenario::new(run.seed, &Menu { faults, links, memories, is_emulated: false });
            assert_eq!(format!("{again} {:?}", again.roles), format!("{run} {:?}", run.roles));
        }
    }
}
