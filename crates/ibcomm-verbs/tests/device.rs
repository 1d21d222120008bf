//! The wrappers on a device: an adapter, or Soft-RoCE.

#[path = "../examples/pingpong.rs"]
mod pingpong;

use std::process::ExitCode;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use ibcomm_verbs::{
    Access, Choice, Completion, CompletionChannel, CompletionQueue, Completions, Context, Host,
    MemoryRegion, Operation, ProtectionDomain, QueuePair, QueueSizes, Remote, Request, Service,
    Span, VerbsError, Wishes,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const PATIENCE: Duration = Duration::from_secs(30);
const WORD: u32 = size_of::<u64>() as u32;

/// Runs `body` on this host's best port, if it has one.
fn check(body: impl FnOnce(&Choice)) {
    match Host::survey().and_then(|host| host.choose(&Wishes::default())) {
        Ok(choice) => body(&choice),
        Err(why) => ibcomm_testing::skip("verbs", why),
    }
}

/// A registered word. It is never freed, so no request can outlive it.
struct Word {
    place: NonNull<u64>,
    region: MemoryRegion,
}

impl Word {
    fn span(&self) -> [Span; 1] {
        [Span::new(self.place.as_ptr().cast(), WORD, self.region.local_key())]
    }

    fn remote(&self) -> Remote {
        Remote { address: self.place.addr().get() as u64, key: self.region.remote_key() }
    }

    fn get(&self) -> u64 {
        // SAFETY: the word is never freed.
        unsafe { self.place.read_volatile() }
    }
}

/// A queue pair with a context of its own. Its parents are dropped before it.
struct End {
    domain: ProtectionDomain,
    channel: CompletionChannel,
    queue: CompletionQueue,
    pair: QueuePair,
}

impl End {
    fn new(choice: &Choice) -> Self {
        let context = Context::open(&choice.port.device).unwrap();
        let domain = context.protection_domain().unwrap();
        let channel = context.completion_channel().unwrap();
        let queue = context.completion_queue(64, Some(&channel)).unwrap();
        let mut sizes = QueueSizes::new(4, 40);
        // More than any device has.
        sizes.inline_bytes = 1 << 16;
        let pair = domain.queue_pair(choice, &queue, sizes).unwrap();
        Self { domain, channel, queue, pair }
    }

    fn connected(choice: &Choice) -> (Self, Self) {
        let (mut near, mut far) = (Self::new(choice), Self::new(choice));
        near.pair.connect(&far.pair.endpoint(), Service::default()).unwrap();
        far.pair.connect(&near.pair.endpoint(), Service::default()).unwrap();
        (near, far)
    }

    fn word(&self, value: u64, access: Access) -> Word {
        let place = NonNull::from(Box::leak(Box::new(value)));
        // SAFETY: the word is never freed, nor put behind a reference again.
        let region = unsafe { self.domain.register(place.cast(), WORD as usize, access) }.unwrap();
        Word { place, region }
    }

    /// Posts a request, and waits for its completion.
    fn perform(&mut self, operation: Operation, word: &Word) -> Completion {
        // SAFETY: the word is left alone until the request has completed.
        unsafe { self.pair.post(&Request::new(7, operation, &word.span())) }.unwrap();
        let completion = self.completions(1)[0];
        assert_eq!(completion.id(), 7);
        completion
    }

    fn completions(&self, count: usize) -> Vec<Completion> {
        let (started, mut room, mut all) = (Instant::now(), Completions::new(), Vec::new());
        while all.len() < count {
            all.extend(self.queue.poll(&mut room).unwrap());
            assert!(started.elapsed() < PATIENCE, "only {all:?} completed");
            std::thread::yield_now();
        }
        assert_eq!(all.len(), count);
        all
    }

    fn is_woken_within(&self, timeout: Duration) -> bool {
        let mut fds = [PollFd::new(&self.channel, PollFlags::IN)];
        poll(&mut fds, Some(&Timespec::try_from(timeout).unwrap())).unwrap() == 1
    }
}

#[test]
fn the_example_plays() {
    check(|_| assert_eq!(pingpong::main(), ExitCode::SUCCESS));
}

#[test]
fn peers_can_do_only_what_a_region_allows() {
    check(|choice| {
        for access in [Access::Local, Access::RemoteRead, Access::RemoteWrite] {
            for needed in [Access::RemoteRead, Access::RemoteWrite] {
                let (mut near, far) = End::connected(choice);
                let (mine, theirs) = (near.word(1, Access::Local), far.word(2, access));
                let (operation, moved) = match needed {
                    Access::RemoteRead => (Operation::Read(theirs.remote()), [2, 2]),
                    _ => (Operation::Write(theirs.remote()), [1, 1]),
                };
                let status = near.perform(operation, &mine).status();
                assert_eq!(status.is_ok(), access == needed, "{operation:?} on {access:?}");
                if let Err(error) = status {
                    assert!(error.to_string().contains("not registered for it"), "{error}");
                } else if needed == Access::RemoteWrite {
                    // An acknowledgement may overtake its write on the way to memory.
                    let started = Instant::now();
                    while theirs.get() == 2 && started.elapsed() < PATIENCE {}
                }
                assert_eq!([mine.get(), theirs.get()], if status.is_ok() { moved } else { [1, 2] });
            }
        }
    });
}

#[test]
fn an_immediate_value_wakes_an_armed_queue() {
    check(|choice| {
        let (mut near, mut far) = End::connected(choice);
        let (mine, theirs) = (near.word(1, Access::Local), far.word(2, Access::RemoteWrite));
        far.pair.post_empty_receives(3, 1).unwrap();
        far.queue.arm().unwrap();
        assert!(!far.is_woken_within(Duration::ZERO));

        let operation = Operation::WriteWithImmediate(theirs.remote(), 0x0102_0304);
        near.perform(operation, &mine).status().unwrap();
        assert!(far.is_woken_within(PATIENCE));
        far.channel.clear().unwrap();
        assert!(!far.is_woken_within(Duration::ZERO));
        let arrival = far.completions(1)[0];
        assert_eq!((arrival.id(), arrival.immediate(), theirs.get()), (3, Some(0x0102_0304), 1));
    });
}

#[test]
fn an_inline_send_needs_no_registration() {
    check(|choice| {
        let (mut near, mut far) = End::connected(choice);
        assert!((WORD as usize..1 << 16).contains(&near.pair.inline_bytes()));
        let (value, theirs) = (1_u64, far.word(2, Access::Local));
        let spans = [Span::new((&raw const value).cast(), WORD, 0)];
        let mut request = Request::new(1, Operation::Send, &spans);
        request.inline = true;
        // SAFETY: the value is readable, and the word is left alone until its receive completes.
        unsafe {
            far.pair.post_receive(2, &theirs.span()).unwrap();
            near.pair.post(&request).unwrap();
        }
        let arrival = far.completions(1)[0];
        assert_eq!((arrival.bytes(), arrival.immediate(), theirs.get()), (8, None, 1));
    });
}

#[test]
fn failing_a_queue_pair_flushes_every_receive() {
    check(|choice| {
        let (mut near, _far) = End::connected(choice);
        near.pair.post_empty_receives(1, 37).unwrap();
        near.pair.fail().unwrap();
        assert!(near.completions(37).iter().all(|it| it.status().unwrap_err().is_flush()));
    });
}

#[test]
fn refusals_name_their_cause() {
    fn refused<T: std::fmt::Debug>(result: Result<T, VerbsError>, cause: &str) {
        let text = result.unwrap_err().to_string();
        assert!(text.contains(cause), "{text}");
    }

    check(|choice| {
        let (mut near, far) = End::connected(choice);
        let (context, limits) = (near.domain.context(), choice.port.limits);
        refused(Context::open("none"), "no verbs device named none");
        let entries = format!("entries are more than the device's {}", limits.completions);
        refused(context.completion_queue(u32::MAX, None), &entries);
        refused(context.completion_queue(1, Some(&far.channel)), "another context");
        let pair = |queue, sends| near.domain.queue_pair(choice, queue, QueueSizes::new(sends, 1));
        refused(pair(&near.queue, u32::MAX), "requests are more than the device's");
        refused(pair(&far.queue, 1), "another context");

        let (peer, mut service) = (far.pair.endpoint(), Service::default());
        refused(near.pair.connect(&peer, service), "from INIT to RTR");
        service.service_level = 16;
        refused(near.pair.connect(&peer, service), "service level 16 is not 0 to 15");
    });
}
