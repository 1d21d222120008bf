//! What only the verbs link promises: work requests, access rights and remedies.

use std::env;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Instant;

use ibcomm_transport::verbs::{Port, PortRequest, describe_devices};
use ibcomm_transport::{LinkError, Usage};
use ibcomm_verbs::{
    CompletionQueue, Completions, Context, Endpoint, Host, Operation, QueuePair, QueueSizes,
    Remote, Request, RequestError, Service, Span, Wishes,
};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::end::{End, KIB, MIB, Message, PATIENCE, Taking, check};
use crate::pair::verbs::{any_port, registered_pool};
use crate::pair::{Kind, sockets};

#[test]
fn a_small_message_costs_one_work_request() {
    if !Kind::Verbs.is_available() {
        return;
    }
    let (mut near, mut far) = Kind::Verbs.pair();
    for round in 0..300 {
        let message = Message::pooled([0, 8, 200, 4 * KIB][round % 4], Usage::Reduce);
        far.tell(&mut near, message);
        check(&mut near, &mut far, [message]);
    }
    assert_eq!([near, far].map(|end| end.link.counters().work_requests), [300; 2]);
}

#[test]
fn a_large_message_keeps_several_work_requests_in_flight() {
    if !Kind::Verbs.is_available() {
        return;
    }
    let (mut near, mut far) = Kind::Verbs.pair();
    near.tell(&mut far, Message::pooled(MIB, Usage::Reduce));
    while near.send().unwrap() {}
    check(&mut near, &mut far, []);
    assert!(near.link.counters().most_in_flight >= 4, "{:?}", near.link.counters());

    for taking in [Taking::Read, Taking::View] {
        let (mut near, mut far) = Kind::Verbs.pair();
        check(&mut near, &mut far, [Message { taking, ..Message::pooled(MIB, Usage::Store) }]);
        assert_eq!(near.link.counters().work_requests, 1);
        assert!(far.link.counters().most_in_flight >= 4, "{:?}", far.link.counters());
    }
}

#[test]
fn ports_are_described_and_refusals_give_the_reason() {
    if !Kind::Verbs.is_available() {
        return;
    }
    assert!(Port::has_hardware());
    let port = Port::open(&any_port()).unwrap();
    let shown = port.to_string();
    let (name, _) = shown.split_once(" (").unwrap();
    let lines = describe_devices().unwrap();
    assert!(lines.iter().any(|line| line.starts_with(&format!("{name} active, "))), "{lines:?}");

    let refusal = |request| Port::open(&request).unwrap_err().to_string();
    let excluded = refusal(PortRequest { allows: &|_, _| false, ..any_port() });
    assert!(excluded.contains(&format!("{name} is excluded")) && excluded.contains("IBCOMM_HCA"));
    let unset = refusal(PortRequest { gid_index: Some(255), ..any_port() });
    assert!(unset.contains(&format!("{name} has no GID 255, only [GID 0")), "{unset}");

    let address = port.prepare().unwrap().address();
    assert!(address.len() < 256);
    for bad in [&[][..], &address[1..], &address[..address.len() - 1], &[0xff; 46]] {
        let [socket, _] = sockets();
        let result = port.prepare().unwrap().connect(bad, Box::new(socket));
        assert!(matches!(result, Err(LinkError::Protocol(_))), "{result:?}");
    }
}

/// The limit holds for a whole process, so the test runs itself again in another.
#[test]
fn a_low_locked_memory_limit_names_the_remedy() {
    const IN_CHILD: &str = "CONFORMANCE_LOW_MEMLOCK";
    const LIMIT: u64 = 2 * MIB as u64;
    if !Kind::Verbs.is_available() {
        return;
    }
    if env::var_os(IN_CHILD).is_none() {
        let name = "verbs_only::a_low_locked_memory_limit_names_the_remedy";
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args(["--exact", name]).env(IN_CHILD, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && report.contains("1 passed"), "{report}");
    }
    setrlimit(Resource::Memlock, Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) }).unwrap();
    let mut held = capabilities(None).unwrap();
    held.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, held).unwrap();

    let port = Port::open(&any_port()).unwrap();
    let _one_link_fits = port.prepare().unwrap();
    let second_link = port.prepare().unwrap_err().to_string();
    let buffer = registered_pool(&port).alloc::<u8>(8 * MIB).unwrap_err().to_string();
    for (text, least) in [(second_link, LIMIT + 1), (buffer, 9 * MIB as u64)] {
        assert!(text.contains(&format!("the limit is {LIMIT}")), "{text}");
        assert!(text.contains("ulimit -l unlimited"), "{text}");
        let needed: u64 = text.split(' ').find_map(|word| word.parse().ok()).unwrap();
        assert!((least..least + MIB as u64).contains(&needed), "{text}");
    }
}

/// A bare queue pair, connected to a link as a faulty peer would be.
struct FaultyPeer {
    pair: QueuePair,
    queue: CompletionQueue,
    slots: Remote,
    _socket: OwnedFd,
}

impl FaultyPeer {
    fn connect() -> (Self, End) {
        let choice = Host::survey().unwrap().choose(&Wishes::default()).unwrap();
        let context = Context::open(&choice.port.device).unwrap();
        let queue = context.completion_queue(4, None).unwrap();
        let mut sizes = QueueSizes::new(1, 1);
        sizes.inline_bytes = 32;
        let domain = context.protection_domain().unwrap();
        let mut pair = domain.queue_pair(&choice, &queue, sizes).unwrap();

        let port = Port::open(&any_port()).unwrap();
        let pending = port.prepare().unwrap();
        let address = pending.address();
        let (greeting, endpoint) = address.split_at(address.len() - Endpoint::BYTES);
        pair.connect(&Endpoint::from_bytes(endpoint).unwrap(), Service::default()).unwrap();
        let [socket, _socket] = sockets();
        let link =
            pending.connect(&[greeting, &pair.endpoint().to_bytes()].concat(), Box::new(socket));
        let key = bytemuck::pod_read_unaligned(&greeting[4..8]);
        let slots = Remote { address: bytemuck::pod_read_unaligned(&greeting[8..]), key };
        (Self { pair, queue, slots, _socket }, End::new(link.unwrap(), registered_pool(&port)))
    }

    /// Posts a frame's header that claims `len` bytes, and waits for the outcome.
    fn post(&mut self, operation: Operation, len: u64) -> Result<(), RequestError> {
        let header = [0, 0, 0, len];
        let spans = [Span::new(header.as_ptr().cast(), 32, 0)];
        let mut request = Request::new(1, operation, &spans);
        request.inline = true;
        // SAFETY: the header is readable during the call.
        unsafe { self.pair.post(&request) }.unwrap();
        let (started, mut room) = (Instant::now(), Completions::new());
        loop {
            if let [completion] = self.queue.poll(&mut room).unwrap() {
                return completion.status();
            }
            assert!(started.elapsed() < PATIENCE);
            std::thread::yield_now();
        }
    }
}

#[test]
fn a_peer_cannot_write_to_the_pool() {
    if !Kind::Verbs.is_available() {
        return;
    }
    let (mut peer, end) = FaultyPeer::connect();
    let buffer = end.pool.alloc::<u64>(4).unwrap();
    let place =
        Remote { address: buffer.as_ptr().addr() as u64, key: buffer.keys().unwrap().remote };
    peer.post(Operation::Write(peer.slots), 7).unwrap();
    let refusal = peer.post(Operation::Write(place), 7).unwrap_err().to_string();
    assert!(refusal.contains("remote access error"), "{refusal}");
    assert_eq!(buffer[..], [0; 4]);
}

#[test]
fn an_impossible_frame_is_an_error() {
    if !Kind::Verbs.is_available() {
        return;
    }
    let (payload, loan, credit) = (1 << 24, 2 << 24, 1 << 16);
    for (immediate, len, repeats, complaint) in [
        (payload, u64::MAX, 1, "impossible length"),
        (loan, 1 << 40, 1, "impossible length"),
        (payload | 0xffff, 0, 1, "outside the slots"),
        (9 << 24, 0, 1, "unknown kind"),
        (credit, 0, 1, "never sent"),
        (payload, 0, 65, "more frames"),
    ] {
        let (mut peer, mut end) = FaultyPeer::connect();
        let operation = Operation::WriteWithImmediate(peer.slots, immediate);
        (0..repeats).for_each(|_| peer.post(operation, len).unwrap());
        let started = Instant::now();
        let error = loop {
            match end.link.arm().and_then(|()| end.link.disarm()) {
                Ok(()) => assert!(started.elapsed() < PATIENCE, "{complaint} passed"),
                Err(error) => break error,
            }
        };
        assert!(matches!(error, LinkError::Protocol(what) if what.contains(complaint)), "{error}");
    }
}
