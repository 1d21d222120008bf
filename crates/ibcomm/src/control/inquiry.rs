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
    let ask = || {
        within(Some(PATIENCE), async {
            Connection::dial(&shared, peer, Request::Inquiry { number }).await?.receive().await
        })
    };
    let liveness = shared.job.settings.liveness;
    // The peer's own neighbours may all have left. So one inquiry at a time stands in for them.
    let answer = if liveness.is_some() && lock(&shared.watch).begin_vigil(peer) {
        let insist = async {
            loop {
                match ask().await {
                    Err(why) if is_silence(&why) => tokio::time::sleep(REDIAL_PAUSE).await,
                    answer => return Ok(answer),
                }
            }
        };
        let Ok(answer) = within(liveness, insist).await else {
            return watch::accuse_of_silence(&shared, peer);
        };
        // A rank that has left owes no more answers. If it has died, its links say so.
        let is_refusal = |why: &io::Error| why.kind() == io::ErrorKind::ConnectionRefused;
        if !answer.as_ref().map_or_else(is_refusal, |status: &Status| status.has_closed) {
            lock(&shared.watch).end_vigil(peer);
        }
        answer
    } else {
        ask().await
    };
    if let Ok(status) = answer {
        shared.publish(News::Status { peer, status });
    }
}

fn is_silence(why: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(why.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | WouldBlock)
}
