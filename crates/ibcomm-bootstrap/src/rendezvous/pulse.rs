//! Heartbeats, from a thread of their own: a rank that is busy between two gathers is still alive.

use std::sync::Weak;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::connection::{Connection, Line};
use super::message::Message;
use crate::BootstrapError;

type Wish = (Weak<Line>, Duration);

pub struct Pulse {
    thread: Option<(Sender<Wish>, JoinHandle<()>)>,
    process: u32,
}

impl Pulse {
    pub fn new() -> Pulse {
        Pulse { thread: None, process: std::process::id() }
    }

    /// Beats on `connection` at least as often as its other end has asked.
    pub fn add(
        &mut self,
        connection: &Connection,
        period_ms: Option<u32>,
    ) -> Result<(), BootstrapError> {
        let Some(period_ms) = period_ms else { return Ok(()) };
        let (wishes, _) = match &mut self.thread {
            Some(thread) => thread,
            none => {
                let (sender, wishes) = mpsc::channel();
                let thread = thread::Builder::new().name("ibcomm-pulse".to_owned());
                let thread = (thread.spawn(move || beat(&wishes)))
                    .map_err(|cause| BootstrapError::io("start a thread for heartbeats", cause))?;
                none.insert((sender, thread))
            }
        };
        let _ = wishes.send((connection.line(), Duration::from_millis(period_ms.max(1).into())));
        Ok(())
    }

    /// Whether this is a forked child, which has neither the thread nor a right to the sockets.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

fn beat(wishes: &Receiver<Wish>) {
    let heartbeat = Message::Heartbeat.encode();
    let (mut lines, mut period, mut last) = (Vec::new(), Duration::MAX, Instant::now());
    loop {
        match wishes.recv_timeout(period.saturating_sub(last.elapsed())) {
            Ok((line, wished)) => {
                lines.push(line);
                period = period.min(wished);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if last.elapsed() >= period {
            lines.iter().filter_map(Weak::upgrade).for_each(|line| line.keep_alive(&heartbeat));
            last = Instant::now();
        }
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((wishes, thread)) if !self.is_inherited() => {
                drop(wishes);
                let _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}
