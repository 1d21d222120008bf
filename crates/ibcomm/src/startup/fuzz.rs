//! Feeds arbitrary start-up records to the decoder, and builds a roster from them.

use std::sync::Arc;

use fastrand::Rng;
use ibcomm_bootstrap::internal::Interface;

use super::listen::outward_address;
use super::record::{Hello, Record, check_agreement, decode_all, encode};
use super::roster::{Endpoints, Identity, Roster};
use crate::{Error, Result};

const MOST_RANKS: usize = 16;

/// `bytes` stand for one whole record, and then for a series of ranks, each a hello and endpoints.
pub(crate) fn fuzz(bytes: &[u8]) {
    let errors = [decode_all::<Hello>(&[bytes]).err(), decode_all::<Endpoints>(&[bytes]).err()];
    assert!(errors.iter().flatten().all(|error| error.rank() == Some(0)));
    let _ = roster_of(bytes);
}

fn roster_of(mut bytes: &[u8]) -> Result<Roster> {
    let (mut hellos, mut endpoints) = (Vec::new(), Vec::new());
    while hellos.len() < MOST_RANKS
        && let Ok(((hello, place), rest)) = postcard::take_from_bytes(bytes)
    {
        hellos.push(round_trip::<Hello>(hello)?);
        endpoints.push(round_trip::<Endpoints>(place)?);
        bytes = rest;
    }
    if hellos.is_empty() {
        return Err(Error::invalid("a job has at least one rank"));
    }
    check_agreement(&hellos)?;
    let identities: Vec<_> = hellos.into_iter().map(|hello| hello.identity).collect();
    for me in &identities {
        if let Ok(address) = outward_address(me, &identities, None) {
            assert!(me.interfaces.iter().any(|own| own.address == address));
        }
    }
    let roster = Roster::new(identities.into_iter().map(Arc::new).collect(), endpoints)?;
    assert_eq!(roster.layout().0.ranks(), roster.size());
    for rank in 0..roster.size() {
        assert_eq!(roster.local_ranks(rank).nth(roster.local_rank(rank)), Some(rank));
        assert!(
            roster.is_crowded(rank)
                || roster.local_ranks(rank).any(|r| roster.identities[r].cpus().count() > 0)
        );
        for peer in 0..rank {
            let link = roster.link(rank, peer);
            assert!(link.is_some() && link == roster.link(peer, rank), "ranks {peer} and {rank}");
        }
    }
    Ok(roster)
}

fn round_trip<T: Record>(value: T) -> Result<T> {
    let record = encode(&Ok(value))?;
    let decoded = Ok(decode_all::<T>(&[&record])?.remove(0));
    assert_eq!(encode(&decoded), Ok(record));
    decoded
}

/// Valid inputs for [`fuzz`].
pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let mut random = Rng::with_seed(6);
    let (hello, endpoints) = rank(&mut random);
    let job =
        |size| (0..size).flat_map(|_| postcard::to_allocvec(&rank(&mut random)).unwrap()).collect();
    (1..7).map(job).chain([encode(&Ok(hello)).unwrap(), encode(&Ok(endpoints)).unwrap()]).collect()
}

fn rank(random: &mut Rng) -> (Hello, Endpoints) {
    let host = random.u8(..3);
    let address = [10, 0, random.u8(..2), host].into();
    let identity = Identity {
        host: postcard::from_bytes(&[host; 17]).unwrap(),
        host_name: format!("host{host}"),
        cpus: vec![random.u64(..4)],
        interfaces: vec![Interface { name: "eth0".into(), address, prefix_len: 24 }],
        allows_shm: random.u8(..4) > 0,
        allows_tcp: random.u8(..4) > 0,
    };
    let fabric = (random.u8(..4) > 0).then(|| vec![random.u8(..6) / 5]);
    let rail = fabric.is_some().then(|| format!("mlx5_{}", random.u8(..2)));
    let endpoints =
        Endpoints { unix: random.u128(..), tcp: Some((address, 7).into()), fabric, rail };
    (Hello { identity, shared_settings: vec!["A=1".into()], nonce: [0; 32] }, endpoints)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn damage(random: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
        for _ in 0..random.u8(..3) {
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
        }
        bytes.truncate(random.usize(..2 * bytes.len()));
        bytes
    }

    #[test]
    fn any_records_give_a_sound_roster_or_an_error() {
        let (mut random, mut rosters) = (Rng::with_seed(6), 0);
        for _ in 0..2000 {
            let ranks = (0..random.u8(1..7)).map(|_| postcard::to_allocvec(&rank(&mut random)));
            let job: Vec<u8> = ranks.flat_map(Result::unwrap).collect();
            rosters += usize::from(roster_of(&job).is_ok());
            let (hello, endpoints) = rank(&mut random);
            let failure = encode::<Hello>(&Err(Error::invalid("no").blaming(9)));
            for bytes in [Ok(job), encode(&Ok(hello)), encode(&Ok(endpoints)), failure] {
                fuzz(&damage(&mut random, bytes.unwrap()));
            }
        }
        assert!((500..2000).contains(&rosters), "{rosters}");
    }

    #[test]
    fn a_record_that_no_rank_could_make_names_its_sender() {
        let hello = || rank(&mut Rng::with_seed(1)).0;
        let good = encode(&Ok(hello())).unwrap();
        let check = |bad: Vec<u8>, kind, words| {
            let error = decode_all::<Hello>(&[&good, &bad]).err().unwrap();
            assert_eq!((error.kind(), error.rank()), (kind, Some(1)));
            assert!(error.to_string().contains(words), "{error}");
        };
        let mut huge = hello();
        huge.identity.cpus = vec![u64::MAX; 1000];
        check(encode(&Ok(huge)).unwrap(), ErrorKind::Transport, "garbled");
        check([&good[..], &[0]].concat(), ErrorKind::Transport, "garbled");
        check(b"\x039.9".to_vec(), ErrorKind::Mismatch, "rank 1 runs ibcomm 9.9");
        assert!(check_agreement(&[hello(), Hello { shared_settings: vec![], ..hello() }]).is_err());
    }
}
