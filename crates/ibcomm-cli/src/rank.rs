//! What `bench` and `check` share: becoming a rank, and keeping all ranks in step about failures.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use ibcomm::internal::ALL_LINKS;
use ibcomm::{Algorithm, Builder, Communicator, Launch, Op};
use ibcomm_bootstrap::Launcher;

use crate::memory::{Arrays, Device, Memory, Place, Shape};
use crate::{failure, launch, output};

const DEFAULT_RANKS: usize = 2;

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct JobArgs {
    /// The ranks to start on this host, where no launcher has started them [default: 2]
    #[arg(long, value_name = "N", value_parser = launch::parse_count::<{ launch::MOST_RANKS }>)]
    ranks: Option<usize>,
    /// Where the data lies. A rank takes the GPU of its local rank, modulo their number
    #[arg(long, ignore_case = true, default_value = "cpu")]
    pub device: Device,
    /// The kind of host memory
    #[arg(long, ignore_case = true, default_value = "slice")]
    pub memory: Memory,
}

/// An algorithm, or `auto`.
#[derive(Clone, Copy, Debug)]
pub struct Choice(pub Option<Algorithm>);

impl FromStr for Choice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if name.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self(None));
        }
        name.parse().map(|known| Self(Some(known))).map_err(|why| format!("{why}, or auto"))
    }
}

/// The job that this process either is a rank of, or is about to start.
pub struct Job {
    /// `None` if the ranks have yet to be started.
    own_rank: Option<usize>,
    pub ranks: usize,
    device: Device,
}

impl JobArgs {
    pub fn job(&self) -> Result<Job> {
        let launch = Launch::from_env().map_err(ibcomm::Error::from)?;
        let (own_rank, ranks) = match (launch.launcher(), self.ranks) {
            (None, asked) => (None, asked.unwrap_or(DEFAULT_RANKS)),
            // The shell of `srun --pty` is a task too, and a lone task may start ranks of its own.
            (Some(Launcher::Srun), Some(asked)) if launch.size() == 1 => (None, asked),
            (Some(launcher), asked) => {
                let (asked, size) = (asked.unwrap_or(launch.size()), launch.size());
                ensure!(asked == size, "--ranks is {asked}, but {launcher} started {size}");
                (Some(launch.rank()), size)
            }
        };
        let device = self.device;
        let is_on_host = device == Device::Cpu || self.memory == Memory::Slice;
        ensure!(
            is_on_host,
            "--memory buffer is host memory, so it can't go with --device {device}"
        );
        Ok(Job { own_rank, ranks, device })
    }
}

impl Job {
    /// Runs `work` on every rank. With no launcher, those are new processes with this one's
    /// arguments. Returns the exit code.
    pub fn run(&self, builder: Builder, work: impl FnOnce(&mut Rank) -> Result<()>) -> Result<u8> {
        let Some(own_rank) = self.own_rank else { return launch::run_self(self.ranks) };
        let outcome = (|| {
            let mut comm = builder.build()?;
            let opened = self.device.open(comm.local_rank());
            let place = match agree(&mut comm, opened) {
                Ok(place) => place,
                Err(error) => return finish(comm, Err(error)),
            };
            let mut rank = Rank { comm, place };
            let outcome = work(&mut rank);
            finish(rank.comm, outcome)
        })();
        outcome.with_context(|| format!("rank {own_rank}"))
    }
}

fn finish(comm: Communicator, outcome: Result<()>) -> Result<u8> {
    match outcome {
        Ok(()) => Ok(comm.close().map(|()| 0)?),
        Err(error) if failure::is_shared(&error) => {
            // A launcher may end the job when one rank exits, and none does until rank 0 closes.
            if comm.rank() == 0 {
                failure::report(&error);
            }
            _ = comm.close();
            Ok(failure::code(&error))
        }
        Err(error) => Err(error),
    }
}

/// One rank, with its device.
pub struct Rank {
    pub comm: Communicator,
    pub place: Box<dyn Place>,
}

impl Rank {
    /// Allocates on all ranks, or fails on all.
    pub fn alloc(&mut self, shape: Shape) -> Result<Box<dyn Arrays>> {
        let arrays = self.place.alloc(&self.comm, shape);
        agree(&mut self.comm, arrays)
    }

    /// Prints a line on rank 0, and tells all ranks whether anyone still reads.
    pub fn print(&mut self, text: impl Display) -> Result<bool> {
        let printed = if self.comm.rank() == 0 { output::print(text) } else { Ok(true) };
        let is_read = agree(&mut self.comm, printed)?;
        Ok(gather(&mut self.comm, u8::from(is_read))?[0] == 1)
    }

    /// The kinds of link between any two ranks.
    pub fn links(&mut self) -> Result<Vec<String>> {
        let comm = &mut self.comm;
        let has = |link| (0..comm.size()).any(|peer| comm.link_to(peer) == Some(link));
        let mut used = ALL_LINKS.map(|link| u8::from(has(link)));
        comm.allreduce_in_place(&mut used, Op::Or)?;
        let used = ALL_LINKS.iter().zip(used).filter(|&(_, used)| used == 1);
        Ok(used.map(|(link, _)| link.to_string()).collect())
    }
}

/// Every rank's `value`. It travels as bytes, which suit any `IBCOMM_CHUNKSIZE`.
pub fn gather<T: Pod>(comm: &mut Communicator, value: T) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); comm.size()];
    values[comm.rank()] = value;
    comm.allreduce_in_place::<u8>(bytemuck::cast_slice_mut(&mut values), Op::Or)?;
    Ok(values)
}

/// Passes on `outcome` if all ranks succeeded. Otherwise all get the lowest failed rank's error.
pub fn agree<T>(comm: &mut Communicator, outcome: Result<T>) -> Result<T> {
    let error = outcome.as_ref().err();
    let mut text = error.map(|error| format!("{error:#}").into_bytes()).unwrap_or_default();
    let all = gather(comm, [error.map_or(0, failure::code).into(), text.len()])?;
    let Some((first, &[code, len])) = all.iter().enumerate().find(|(_, [code, _])| *code != 0)
    else {
        return outcome;
    };
    text.resize(len, 0);
    comm.broadcast(&mut text, first)?;
    let others = match all.iter().filter(|[code, _]| *code != 0).count() - 1 {
        0 => String::new(),
        more => format!(" (and {more} more)"),
    };
    Err(failure::shared(
        code as u8,
        format!("rank {first}{others}: {}", String::from_utf8_lossy(&text)),
    ))
}
