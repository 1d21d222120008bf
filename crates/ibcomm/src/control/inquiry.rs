//! Asking a peer that this rank waits for what it is doing.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::protocol::{Request, Status};
use super::socket::{Connection, within};
use super::{News, Shared, watch};
use crate::sync::lock;

const PATIENCE: Duration = Duration::from_secs(5);
const REDIAL_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn inquire(shared: Arc<Shared>, peer: usize, number: u64) {
    // The peer's own neighbours may all have left. So one inquiry at a time stands in for them.
    let is_vigil = shared.job.settings.liveness.is_some() && lock(&shared.watch).begin_vigil(peer);
    let answer = match is_vigil {
        true => keep_vigil(&shared, peer, number).await,
        false => ask(&shared, peer, number).await,
    };
    if let Ok(status) = answer {
        shared.publish(News::Status { peer, status });
    }
}

async fn ask(shared: &Shared, peer: usize, number: u64) -> io::Result<Status> {
    let question = async {
        Connection::dial(shared, peer, Request::Inquiry { number }).await?.receive().await
    };
    within(Some(PATIENCE), question).await
}

/// Asks until the silence ends, or has lasted for the liveness limit.
async fn keep_vigil(shared: &Shared, peer: usize, number: u64) -> io::Result<Status> {
    let insist = async {
        loop {
            match ask(shared, peer, number).await {
                Err(why) if is_silence(&why) => tokio::time::sleep(REDIAL_PAUSE).await,
                answer => return Ok(answer),
            }
        }
    };
    let answer = within(shared.job.settings.liveness, insist).await;
    let answer = answer.inspect_err(|_| watch::accuse_of_silence(shared, peer))?;
    // A rank that has left owes no more answers. If it has died, its links say so.
    let has_left = match &answer {
        Ok(status) => status.has_closed,
        Err(why) => why.kind() == io::ErrorKind::ConnectionRefused,
    };
    if !has_left {
        lock(&shared.watch).end_vigil(peer);
    }
    answer
}

fn is_silence(why: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(why.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | WouldBlock)
}
