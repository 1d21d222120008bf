//! Opening a link. Either rank may dial; if both do at once, the lower rank's call goes ahead.

use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use ibcomm_transport::internal::{ShmLink, ShmSetup, Side};
use ibcomm_transport::{Link, LinkError, LinkKind, TcpLink};

use super::protocol::{Channel, Request};
use super::socket::{Connection, within};
use super::{News, Shared};
use crate::Error;
use crate::startup::Job;
use crate::sync::lock;

/// Who is opening, or has opened, a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    ThisRank,
    Peer,
}

/// Whether the link is this rank's to dial.
pub(super) fn claim_for_dialling(shared: &Shared, peer: usize, channel: Channel) -> bool {
    match lock(&shared.claims).entry((peer, channel)) {
        Entry::Occupied(_) => false,
        Entry::Vacant(entry) => *entry.insert(Claim::ThisRank) == Claim::ThisRank,
    }
}

pub(super) async fn dial(shared: Arc<Shared>, peer: usize, channel: Channel) {
    let opening = async {
        let connection = Connection::dial(&shared, peer, Request::Link(channel)).await?;
        match connection.receive().await? {
            true => build(&shared.job, &connection, peer, Side::First).await.map(Some),
            false => Ok(None),
        }
    };
    let outcome = within(shared.job.settings.liveness, opening).await;
    // If the peer's call went ahead, it may have used the link and left before hearing this one.
    if lock(&shared.claims).get(&(peer, channel)) == Some(&Claim::ThisRank)
        || matches!(outcome, Ok(Some(_)))
    {
        report(&shared, peer, channel, outcome);
    }
}

pub(super) async fn answer(shared: &Shared, connection: Connection, peer: usize, channel: Channel) {
    let goes_ahead = {
        let mut claims = lock(&shared.claims);
        let goes_ahead = match claims.get(&(peer, channel)) {
            None => true,
            Some(claim) => *claim == Claim::ThisRank && peer < shared.job.rank,
        };
        if goes_ahead {
            claims.insert((peer, channel), Claim::Peer);
        }
        goes_ahead
    };
    if !goes_ahead {
        return drop(connection.send(&false).await);
    }
    let opening = async {
        connection.send(&true).await?;
        build(&shared.job, &connection, peer, Side::Second).await.map(Some)
    };
    let outcome = within(shared.job.settings.liveness, opening).await;
    report(shared, peer, channel, outcome);
}

fn report(
    shared: &Shared,
    peer: usize,
    channel: Channel,
    outcome: io::Result<Option<Box<dyn Link>>>,
) {
    let why = match outcome {
        Ok(Some(link)) => return shared.publish(News::Link { peer, channel, link }),
        Ok(None) => return,
        Err(why) => why,
    };
    let to_do = format!("open a link to {}", shared.job.roster.name(peer));
    if shared.fail_if_out_of_files(&why, &to_do) {
        return;
    }
    if why.get_ref().is_some_and(|inner| inner.is::<LinkError>()) {
        shared.fail(Error::transport(format_args!("could not {to_do}: {why}")));
    } else {
        shared.publish(News::Unreachable { peer, cause: why.to_string() });
    }
}

/// Trades what the link needs. A [`LinkError`] inside the error means that this rank is at fault.
async fn build(
    job: &Job,
    connection: &Connection,
    peer: usize,
    side: Side,
) -> io::Result<Box<dyn Link>> {
    match (job.link_to(peer), &job.adapter) {
        (Some(LinkKind::Shm), _) => {
            let (memory, peer_pool) = if side == Side::First {
                let local_ranks = job.roster.local_ranks(job.rank).count();
                let memory = ShmLink::create_memory(local_ranks).map_err(io::Error::other)?;
                connection.send_files(&[memory.as_fd(), job.pool.file()]).await?;
                let [peer_pool] = connection.receive_files().await?;
                (memory, peer_pool)
            } else {
                let [memory, peer_pool] = connection.receive_files().await?;
                connection.send_files(&[job.pool.file()]).await?;
                (memory, peer_pool)
            };
            let socket = connection.duplicate()?;
            let setup = ShmSetup { side, memory, peer_pool, socket, cross_memory_reads: true };
            Ok(Box::new(ShmLink::new(setup).map_err(io::Error::other)?))
        }
        (Some(LinkKind::Verbs), Some(adapter)) => {
            let (pending, address) = adapter.prepare().map_err(io::Error::other)?;
            connection.send(&address).await?;
            let peer_address: Vec<u8> = connection.receive().await?;
            let link = pending
                .connect(&peer_address, connection.duplicate()?)
                .map_err(io::Error::other)?;
            // Neither end may send before the other's queue pair is ready to receive.
            connection.send(&()).await?;
            connection.receive::<()>().await?;
            Ok(link)
        }
        _ => Ok(Box::new(TcpLink::new(connection.duplicate()?).map_err(io::Error::other)?)),
    }
}
