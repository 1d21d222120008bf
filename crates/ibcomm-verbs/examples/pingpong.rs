//! Two queue pairs on this host's best port pass a message back and forth in pool memory.

use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcomm_pool::{Buffer, Keys, Pool, Region, Registrar, Registration};
use ibcomm_verbs::{
    Access, CompletionQueue, Completions, Context, Host, MemoryRegion, Operation, ProtectionDomain,
    QueuePair, QueueSizes, Request, Service, Span, Wishes,
};

const ROUNDS: u32 = 100;
const ELEMENTS: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(10);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Registers each segment of a pool with the adapter.
struct Adapter(ProtectionDomain);

impl Registrar for Adapter {
    unsafe fn register(&self, region: Region) -> Result<Box<dyn Registration>> {
        // SAFETY: the pool keeps the region mapped while it is registered.
        let region = unsafe { self.0.register(region.start, region.len, Access::Local) }?;
        Ok(Box::new(Registered(region)))
    }
}

struct Registered(MemoryRegion);

impl Registration for Registered {
    fn keys(&self) -> Keys {
        Keys { local: self.0.local_key(), remote: self.0.remote_key() }
    }
}

struct Player {
    /// Dropped before the buffer, so that the adapter lets go of it first.
    pair: QueuePair,
    buffer: Buffer<u32>,
}

impl Player {
    fn span(&mut self) -> Result<Span> {
        let key = self.buffer.keys().ok_or("the pool is not registered")?.local;
        let bytes = size_of_val(&self.buffer[..]) as u32;
        Ok(Span::new(self.buffer.as_mut_ptr().cast(), bytes, key))
    }
}

/// Sends one player's buffer into the other's, which then adds one to each element.
fn pass(from: &mut Player, to: &mut Player, queue: &CompletionQueue) -> Result<()> {
    let (source, target) = (from.span()?, to.span()?);
    // SAFETY: neither buffer is used again until both requests have completed.
    unsafe {
        to.pair.post_receive(1, &[target])?;
        from.pair.post(&Request::new(2, Operation::Send, &[source]))?;
    }
    let (started, mut room, mut completed) = (Instant::now(), Completions::new(), 0);
    while completed < 2 {
        for completion in queue.poll(&mut room)? {
            completion.status()?;
            completed += 1;
        }
        if started.elapsed() > TIMEOUT {
            return Err("the message did not arrive".into());
        }
    }
    to.buffer.iter_mut().for_each(|element| *element += 1);
    Ok(())
}

fn play() -> Result<()> {
    let choice = Host::survey()?.choose(&Wishes::default())?;
    let context = Context::open(&choice.port.device)?;
    let domain = context.protection_domain()?;
    let pool = Pool::builder().registrar(Arc::new(Adapter(domain.clone()))).build()?;
    let queue = context.completion_queue(4, None)?;
    let player = || -> Result<Player> {
        let pair = domain.queue_pair(&choice, &queue, QueueSizes::new(1, 1))?;
        Ok(Player { pair, buffer: pool.alloc(ELEMENTS)? })
    };
    let (mut left, mut right) = (player()?, player()?);
    left.pair.connect(&right.pair.endpoint(), Service::default())?;
    right.pair.connect(&left.pair.endpoint(), Service::default())?;

    let started = Instant::now();
    for _ in 0..ROUNDS {
        pass(&mut left, &mut right, &queue)?;
        pass(&mut right, &mut left, &queue)?;
    }
    let each = started.elapsed() / ROUNDS;
    if left.buffer.iter().any(|&element| element != 2 * ROUNDS) {
        return Err("the message came back wrong".into());
    }
    println!("{ROUNDS} round trips on {choice}, {each:.1?} each");
    Ok(())
}

pub(crate) fn main() -> ExitCode {
    let outcome = play().inspect_err(|error| eprintln!("pingpong: {error}"));
    u8::from(outcome.is_err()).into()
}
