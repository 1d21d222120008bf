//! Carries a scenario out: starts the ranks, does what they can't do themselves, and clears up.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use super::fault::{Fault, Link, name};
use super::scenario::{Return, Scenario};
use super::{leftovers, network};
use crate::cluster::bridge::{self, Bridge};
use crate::cluster::random_text;
use crate::ranks::protocol::{self, Event, Orders};
use crate::ranks::{Program, Ranks, Record};

/// Only the run's own namespaces can reach it.
const ROOT_PORT: u16 = 29400;

#[derive(Default)]
pub struct Trial {
    pub records: Vec<Record>,
    pub injected: Option<Duration>,
    pub has_hung: bool,
    pub leftovers: Vec<String>,
}

pub fn execute(scenario: &Scenario, program: &Program) -> Result<Trial> {
    let temporary = tempfile::Builder::new().prefix("ibcomm-chaos-").tempdir()?;
    let folders = [temporary.path(), Path::new(leftovers::SHARED_MEMORY)];
    let files_before = leftovers::files(&folders);
    let host_count = scenario.hosts.iter().max().map_or(1, |last| last + 1);
    let bridge =
        (scenario.link == Link::Hosts).then(|| Bridge::new(host_count, None)).transpose()?;

    let token = random_text()?;
    let command = |rank| -> Result<_> {
        let mut command = command(scenario, rank, program, bridge.as_ref(), &token)?;
        command.current_dir(temporary.path()).env("TMPDIR", temporary.path());
        Ok((scenario.fault != Fault::Absent || rank != scenario.victim).then_some(command))
    };
    let ranks = Ranks::spawn((0..scenario.size()).map(command).collect::<Result<_>>()?)?;
    let mut run = Run { scenario, bridge, ranks, injected: None, is_back: false };
    let has_hung = !run.see_through()?;

    let Run { bridge, mut ranks, injected, .. } = run;
    let mut left = if has_hung { Vec::new() } else { leftovers::processes(&ranks.groups()) };
    let records = std::mem::take(&mut ranks.records);
    drop(ranks);
    if let Some(holders) = bridge.map(|bridge| bridge.holders()) {
        left.extend(leftovers::processes(&holders));
    }
    let files = leftovers::files(&folders);
    left.extend(files.difference(&files_before).map(|file| file.display().to_string()));
    Ok(Trial { records, injected, has_hung, leftovers: left })
}

fn command(
    scenario: &Scenario,
    rank: usize,
    program: &Program,
    bridge: Option<&Bridge>,
    token: &str,
) -> Result<Command> {
    let on_host = |bridge: &Bridge| bridge.hosts[scenario.hosts[rank]].command(&program.path);
    let mut command = bridge.map_or_else(|| Command::new(&program.path), on_host);
    let is_twin = scenario.fault == Fault::Twin && rank == scenario.victim;
    let place = (if is_twin { scenario.claimed } else { rank }, scenario.size());
    program.enlist(&mut command, &Orders::Chaos(scenario.roles[rank].clone()), place, token)?;
    command.env("IBCOMM_TRANSPORT", name(scenario.link));
    if bridge.is_some() {
        command.env("IBCOMM_TRANSPORT", "shm,tcp");
        command.env("IBCOMM_ROOT", format!("{}:{ROOT_PORT}", bridge::address(0)));
    }
    command.env("IBCOMM_TIMEOUT", scenario.timeout.as_secs().to_string());
    command.env("IBCOMM_LIVENESS", scenario.liveness.as_secs().to_string());
    // Printing one takes seconds, before a panic begins to unwind.
    command.env("RUST_BACKTRACE", "0");
    // Or else PoCL compiles a kernel again for many lengths, in mid-call.
    command.env("POCL_WORK_GROUP_SPECIALIZATION", "0");
    Ok(command)
}

struct Run<'a> {
    scenario: &'a Scenario,
    // The ranks end before their namespaces do.
    ranks: Ranks,
    bridge: Option<Bridge>,
    injected: Option<Duration>,
    is_back: bool,
}

impl Run<'_> {
    /// Whether all ranks ended in time.
    fn see_through(&mut self) -> Result<bool> {
        let Scenario { fault, victim, hang_limit, comeback, .. } = *self.scenario;
        let everyone = Vec::from_iter(0..self.scenario.size());
        let (started, mut has_begun) = (Instant::now(), false);
        while !self.ranks.have_ended() {
            if started.elapsed() > hang_limit {
                return Ok(false);
            }
            self.ranks.listen()?;
            // All begin together, so that no timeout runs while a process loads.
            if !has_begun && self.have_reached(&everyone, &Event::Ready) {
                has_begun = true;
                self.injected = matches!(fault, Fault::Absent | Fault::Twin).then(protocol::now);
                everyone.iter().for_each(|&rank| self.ranks.cue(rank));
            }
            if let (None, Some(time)) =
                (self.injected, self.ranks.records[victim].time_of(&Event::Injected))
            {
                self.injected = Some(self.inject()?.unwrap_or(time));
            }
            if self.is_back || self.is_due_back() {
                self.bring_back()?;
            }
            let first = match comeback {
                Return::OnceOthersExited => self.scenario.side(false),
                _ => everyone.clone(),
            };
            for group in [&first, &everyone] {
                if self.have_reached(group, &Event::Done) {
                    group.iter().for_each(|&rank| self.ranks.release(rank));
                }
            }
        }
        Ok(true)
    }

    fn have_reached(&self, ranks: &[usize], event: &Event) -> bool {
        let mut records = ranks.iter().map(|&rank| &self.ranks.records[rank]);
        records.all(|record| record.exit.is_some() || record.time_of(event).is_some())
    }

    /// Does the victim's bidding, and says when, if the fault is the network's.
    fn inject(&mut self) -> Result<Option<Duration>> {
        let Scenario { seed, fault, victim, ref hosts, .. } = *self.scenario;
        let Some(bridge) = self.bridge.as_ref().filter(|_| fault.needs_hosts()) else {
            return Ok(None);
        };
        match fault {
            Fault::Cut => network::cut(bridge, hosts[victim])?,
            _ => network::lose_packets(bridge, hosts[victim], &mut Rng::with_seed(seed))?,
        }
        self.ranks.cue(victim);
        Ok(Some(protocol::now()))
    }

    fn is_due_back(&self) -> bool {
        let Some(injected) = self.injected else { return false };
        let others = self.scenario.side(false);
        let mut records = others.iter().map(|&rank| &self.ranks.records[rank]);
        match self.scenario.comeback {
            Return::After(time) => protocol::now() >= injected + time,
            Return::OnceOthersFailed => records.all(|record| record.failures().next().is_some()),
            Return::OnceOthersShrank => {
                let has_shrunk = |record: &Record| record.shrinks().next().is_some();
                let others_gave_up =
                    self.scenario.fault != Fault::Cut && self.have_reached(&others, &Event::Done);
                others_gave_up || self.ranks.records.iter().any(has_shrunk)
            }
            Return::OnceOthersExited => records.all(|record| record.exit.is_some()),
            Return::Never => false,
        }
    }

    fn bring_back(&mut self) -> Result<()> {
        let Scenario { fault, victim, ref hosts, .. } = *self.scenario;
        match (fault, &self.bridge, std::mem::replace(&mut self.is_back, true)) {
            // Again and again, since the victim reports before it stops.
            (Fault::Stop | Fault::Pause, ..) => self.ranks.resume(victim),
            (Fault::Cut, Some(bridge), false) => network::heal(bridge, hosts[victim])?,
            (Fault::Overdue, _, false) => self.ranks.cue(victim),
            _ => {}
        }
        Ok(())
    }
}
