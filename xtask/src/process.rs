//! Runs other programs, and shows them as lines that a shell would run the same way.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::{folders, interrupt};

const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(10);

/// Cargo, in the checkout.
pub fn cargo(args: &[&str]) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(folders::workspace()).args(args);
    cargo
}

/// Shows a command, runs it, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    println!("$ {}", shell_line(command));
    let status = command.status().with_context(|| cannot_start(command))?;
    succeeded(command, status)
}

/// What a command prints. Its errors go to the terminal.
pub fn read(command: &mut Command) -> Result<String> {
    command.stdin(Stdio::null()).stderr(Stdio::inherit());
    let output = command.output().with_context(|| cannot_start(command))?;
    succeeded(command, output.status)?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs a command, and hands over each line of its output and errors.
pub fn stream(command: Command, on_line: impl FnMut(String)) -> Result<ExitStatus> {
    let (mut job, output) = Job::spawn(command)?;
    lines(output).for_each(on_line);
    Ok(job.0.wait()?)
}

/// A process that ends when this is dropped, or when the thread that started it ends.
pub struct Job(Child);

impl Job {
    /// Starts a command, with its output and errors in one pipe.
    pub fn spawn(command: Command) -> Result<(Self, PipeReader)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self::spawn_into(command, writer.into())?, reader))
    }

    pub fn spawn_into(mut command: Command, output: OwnedFd) -> Result<Self> {
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        command.spawn().map(Self).with_context(|| cannot_start(&command))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok().flatten()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // A launcher that is asked first ends its ranks, and removes its files.
        if self.status().is_none() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        }
        let asked = Instant::now();
        while self.status().is_none() && asked.elapsed() < TIME_TO_CLEAN_UP {
            thread::sleep(Duration::from_millis(10));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A pipe's lines, whatever their encoding and line ending.
pub fn lines(pipe: PipeReader) -> impl Iterator<Item = String> {
    let lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).trim_end_matches('\r').to_owned())
}

/// A command with its variables, quoted for a shell.
pub fn shell_line(command: &Command) -> String {
    let variables = command.get_envs().filter_map(|(name, value)| Some(assignment(name, value?)));
    let words = [command.get_program()].into_iter().chain(command.get_args()).map(quote);
    variables.chain(words).collect::<Vec<_>>().join(" ")
}

/// A shell command that runs `command` in its working folder, and leaves the shell's own alone.
pub fn subshell(command: &Command) -> Result<String> {
    let here = env::current_dir()?;
    let folder = command.get_current_dir().map_or(here.clone(), |folder| here.join(folder));
    Ok(format!("(cd {} && {})", quote(&folder), shell_line(command)))
}

pub fn assignment(name: &OsStr, value: &OsStr) -> String {
    format!("{}={}", name.display(), quote(value))
}

pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    // Quoting every `=` and `,` would be correct, but makes flags hard to read.
    let is_flag = word.starts_with('-') || !word.contains('=');
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_=,./:+".contains(c);
    if is_flag && !word.is_empty() && word.chars().all(plain) {
        return word.into_owned();
    }
    shlex::Quoter::new().allow_nul(true).quote(&word).unwrap_or_default().into_owned()
}

/// `first`, followed by what the list variable `name` holds now.
pub fn prepended(name: &str, first: &[impl AsRef<OsStr>]) -> Result<std::ffi::OsString> {
    let old = env::var_os(name).unwrap_or_default();
    let old = env::split_paths(&old).filter(|path| !path.as_os_str().is_empty());
    Ok(env::join_paths(first.iter().map(|path| path.as_ref().into()).chain(old))?)
}

fn succeeded(command: &Command, status: ExitStatus) -> Result<()> {
    interrupt::check()?;
    ensure!(status.success(), "`{}` failed ({status})", shell_line(command));
    Ok(())
}

fn cannot_start(command: &Command) -> String {
    format!("can't start {}", command.get_program().display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_what_was_quoted() {
        let words = ["", "a b", "$(true)", "it's", "80;90", "--x=[a,b]", "*", "a=b", "~", "1\n2"];
        let folder = tempfile::Builder::new().prefix("a folder's $name").tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"printf '<%s>' "$PWD" "$WORD" "$@""#, "sh"]).args(words);
        command.env("WORD", "`x` \"y\"").current_dir(folder.path());

        let printed = read(Command::new("sh").args(["-c", &subshell(&command).unwrap()])).unwrap();
        assert_eq!(
            printed,
            format!("<{}><`x` \"y\"><{}>", folder.path().display(), words.join("><"))
        );
    }
}
