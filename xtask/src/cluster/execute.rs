//! Runs cases' processes to their end, here or in guests.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cases::{Case, Outcome};
use super::launchers;
use crate::interrupt;
use crate::process::{self, Job};
use crate::softroce::{self, Guests};

const POLL: Duration = Duration::from_millis(20);

/// How long the others may go on once a process has failed. They may be waiting for it.
const GRACE: Duration = Duration::from_secs(5);

const BOOT_TIME: Duration = Duration::from_secs(300);

/// Precedes a host's status for a case on its console.
const END_MARK: &str = "\u{1}ibcomm-case-end ";

/// Starts the commands together. However it returns, they have ended.
pub fn here(commands: Vec<Command>, timeout: Duration) -> Result<Outcome> {
    let _deferred = interrupt::defer();
    let (sender, lines) = mpsc::channel();
    let mut jobs = Vec::new();
    for mut command in commands {
        // A launcher that got both the terminal's Ctrl-C and our signal would not clean up.
        command.process_group(0);
        let (job, output) = Job::spawn(command)?;
        jobs.push(job);
        let sender = sender.clone();
        thread::spawn(move || process::lines(output).try_for_each(|line| sender.send(line)));
    }
    drop(sender);

    let (started, mut limit, mut outcome) = (Instant::now(), timeout, Outcome::default());
    while !jobs.is_empty() && started.elapsed() < limit {
        interrupt::check()?;
        match lines.recv_timeout(POLL) {
            Ok(line) => outcome.output.push(line),
            Err(RecvTimeoutError::Disconnected) => thread::sleep(POLL),
            Err(RecvTimeoutError::Timeout) => {}
        }
        jobs.retain_mut(|job| {
            let Some(status) = job.status() else { return true };
            if !status.success() && outcome.failure.is_none() {
                outcome.failure = Some(status.to_string());
                limit = started.elapsed() + GRACE;
            }
            false
        });
    }
    if outcome.failure.is_none() && !jobs.is_empty() {
        // What they say of being ended would only mislead.
        return Ok(Outcome { failure: Some(timed_out(timeout)), ..outcome });
    }
    drop(jobs);
    outcome.output.extend(std::iter::from_fn(|| lines.recv_timeout(GRACE).ok()));
    Ok(outcome)
}

/// Runs all the cases in one boot, in `folder`, and hands over each outcome as it is complete.
pub fn in_guests(
    cases: &[Case],
    folder: &Path,
    timeout: Duration,
    mut on_outcome: impl FnMut(&Case, Outcome),
) -> Result<()> {
    let hosts = cases.iter().map(|case| case.layout.len()).max().unwrap_or(1);
    let mut shell = Command::new("bash");
    shell.current_dir(softroce::SHARED).args(["-c", &guest_script(cases, timeout)]);
    let total = timeout.saturating_mul(cases.len() as u32).saturating_add(BOOT_TIME);
    let guests = Guests { hosts, timeout: total, shared: Some(folder.to_owned()) };

    // The script keeps the hosts in step, but their consoles may lag.
    let mut outcomes: Vec<Outcome> = cases.iter().map(|_| Outcome::default()).collect();
    let mut current = vec![0; hosts];
    let result = guests.run(&shell, |host, line| {
        let index = current[host];
        let Some(outcome) = outcomes.get_mut(index) else { return };
        let Some((_, status)) = line.split_once(END_MARK) else {
            return outcome.output.push(line.to_owned());
        };
        let failure = match status {
            "0" => None,
            "124" => Some(timed_out(timeout)),
            _ => Some(format!("exit status {status} on host{host}")),
        };
        outcome.failure = outcome.failure.take().or(failure);
        current[host] += 1;
        if current.iter().all(|&other| other > index) {
            on_outcome(&cases[index], std::mem::take(outcome));
        }
    });
    outcomes.iter().flat_map(|outcome| &outcome.output).for_each(|line| eprintln!("{line}"));
    result?;
    anyhow::ensure!(current.iter().all(|&done| done == cases.len()), "a guest stopped early");
    Ok(())
}

fn guest_script(cases: &[Case], timeout: Duration) -> String {
    let mut script = format!("limit={} mark='{END_MARK}'\n", timeout.as_secs_f64());
    script += include_str!("guest.sh");
    for (index, case) in cases.iter().enumerate() {
        for (host, rank) in launchers::direct(&case.command, &case.layout) {
            script += &format!("start_on {host} {}\n", process::quote(process::shell_line(&rank)));
        }
        script += &format!("finish_case {index}\n");
    }
    script
}

fn timed_out(timeout: Duration) -> String {
    format!("it did not finish in {} (see --timeout)", humantime::format_duration(timeout))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(scripts: &[&str], timeout: Duration) -> (Option<String>, Vec<String>) {
        let shell = |script: &&str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]);
            shell
        };
        let mut outcome = here(scripts.iter().map(shell).collect(), timeout).unwrap();
        outcome.output.sort();
        (outcome.failure, outcome.output)
    }

    #[test]
    fn any_process_can_fail_a_case() {
        let (failure, output) = run(&["echo a", "echo b >&2; exit 5"], Duration::MAX);
        assert_eq!(failure.unwrap(), "exit status: 5");
        assert_eq!(output, ["a", "b"]);
    }

    #[test]
    fn a_case_that_hangs_is_ended() {
        let (failure, _) = run(&["true", "exec sleep 1000"], POLL);
        assert_eq!(failure.unwrap(), "it did not finish in 20ms (see --timeout)");
    }
}
