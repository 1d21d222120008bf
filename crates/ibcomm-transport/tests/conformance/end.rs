//! One end of a link with a list of work, which checks every answer against the contract.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ibcomm_pool::internal::{Location, Locator};
use ibcomm_pool::{Buffer, Pool};
use ibcomm_transport::{DONE, GRAIN, Link, LinkError, Outgoing, Stamp, Target, Ticket, Usage};
use rustix::event::{Timespec, poll};

/// How long anything that must happen may take, on a loaded or emulated machine.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const NAP: Duration = Duration::from_millis(20);
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Fills the bytes around a message, targets before they are written, and sources once they are
/// given back. It occurs in no message.
pub const POISON: u8 = 0xee;
/// Odd, so that no message is aligned.
const MARGIN: usize = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taking {
    View,
    Read,
    /// Each in turn.
    Both,
}

/// A message, and how each side handles it.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub len: usize,
    pub pooled_source: bool,
    pub pooled_target: bool,
    pub may_lend: bool,
    pub usage: Usage,
    pub taking: Taking,
    /// The most bytes that the receiver takes at a time.
    pub bite: usize,
}

impl Message {
    /// From and to ordinary memory, and not lent.
    pub fn plain(len: usize) -> Self {
        Self {
            len,
            pooled_source: false,
            pooled_target: false,
            may_lend: false,
            usage: Usage::FanOut,
            taking: Taking::Read,
            bite: usize::MAX,
        }
    }

    /// From and to pool memory, lent, and taken as `usage` says.
    pub fn pooled(len: usize, usage: Usage) -> Self {
        let taking = if usage == Usage::Reduce { Taking::View } else { Taking::Read };
        let (pooled_source, pooled_target, may_lend) = (true, true, true);
        Self { pooled_source, pooled_target, may_lend, usage, taking, ..Self::plain(len) }
    }
}

fn stamp(number: usize) -> Stamp {
    Stamp([number as u64, !(number as u64), u64::MAX / (number as u64 + 1)])
}

fn contents(number: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        // A prime number of words, so that no slot or ring is a multiple of the period.
        let words = (1..=8191_u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes());
        let period: Vec<_> = words.map(|word| word & 0x7f7f_7f7f_7f7f_7f7f).collect();
        bytemuck::cast_slice::<_, u8>(&period).repeat(80)
    });
    &NOISE[number * 41 % 65_521..][..len]
}

/// A message's memory on one side, between margins. The link may be using it, so it is reached
/// through one raw pointer.
pub struct Memory {
    _owner: Result<Buffer<u8>, Vec<u8>>,
    first: *mut u8,
    len: usize,
}

// SAFETY: the pointer is into memory that this owns.
unsafe impl Send for Memory {}

impl Memory {
    fn new(pool: Option<&Pool>, len: usize) -> Self {
        let whole = len + 2 * MARGIN;
        let mut owner = pool.map(|pool| pool.alloc(whole).unwrap()).ok_or_else(|| vec![0; whole]);
        let first = owner.as_mut().map_or_else(|vec| vec.as_mut_ptr(), |buf| buf.as_mut_ptr());
        let memory = Self { _owner: owner, first, len };
        memory.poison();
        memory
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.first.wrapping_add(MARGIN + offset)
    }

    pub fn poison(&self) {
        // SAFETY: these are the owner's bytes.
        unsafe { self.first.write_bytes(POISON, self.len + 2 * MARGIN) }
    }

    /// A copy of the message's bytes, after checking the margins.
    pub fn snapshot(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len + 2 * MARGIN];
        // SAFETY: as for `poison`.
        unsafe { self.first.copy_to(bytes.as_mut_ptr(), bytes.len()) };
        let margins = [&bytes[..MARGIN], &bytes[MARGIN + self.len..]];
        assert_eq!(margins, [[POISON; MARGIN]; 2], "the link wrote outside a message");
        bytes[MARGIN..][..self.len].to_vec()
    }
}

pub struct Transfer {
    number: usize,
    message: Message,
    pub memory: Memory,
    /// The bytes that the link has taken on.
    moved: usize,
    /// Each call's ticket, and the bytes taken on up to it.
    calls: Vec<(Ticket, usize)>,
    ticket: Ticket,
}

impl Transfer {
    fn is_moved(&self) -> bool {
        !self.calls.is_empty() && self.moved == self.message.len
    }

    /// The start of a receive that `link` vouches for.
    pub fn confirmed(&self, link: &mut dyn Link) -> Vec<u8> {
        let done = |&&(ticket, _): &&(Ticket, usize)| link.read_is_done(ticket).unwrap_or(false);
        let len = self.calls.iter().take_while(done).last().map_or(0, |&(_, len)| len);
        self.memory.snapshot()[..len].to_vec()
    }

    fn record(&mut self, len: usize, ticket: Ticket, last_ticket: &mut Ticket) {
        assert!(len > 0 || self.message.len == 0, "nothing moved of {:?}", self.message);
        self.moved += len;
        self.calls.push((ticket, self.moved));
        if ticket != DONE {
            assert!(ticket > *last_ticket, "tickets go up");
            (self.ticket, *last_ticket) = (ticket, ticket);
        }
    }
}

#[derive(Default)]
pub struct Direction {
    pub transfers: VecDeque<Transfer>,
    count: usize,
    last_ticket: Ticket,
}

impl Direction {
    fn push(&mut self, message: Message, memory: Memory) {
        let number = self.count;
        self.count += 1;
        let transfer = Transfer { number, message, memory, moved: 0, calls: vec![], ticket: DONE };
        self.transfers.push_back(transfer);
    }
}

pub struct End {
    /// Declared first, so that it is revoked before the memory goes.
    pub link: Box<dyn Link>,
    pub pool: Pool,
    locator: Locator,
    pub sends: Direction,
    pub receives: Direction,
    /// What the link must say is left of the message that is being taken.
    left: Option<usize>,
    flushed: bool,
}

impl End {
    pub fn new(link: impl Link + 'static, pool: Pool) -> Self {
        let (link, locator) = (Box::new(link), Locator::new(pool.clone()));
        let (sends, receives) = Default::default();
        Self { link, pool, locator, sends, receives, left: None, flushed: true }
    }

    /// Adds `message` to this end's work, and to that of `peer`.
    pub fn tell(&mut self, peer: &mut End, message: Message) {
        let source = Memory::new(message.pooled_source.then_some(&self.pool), message.len);
        let bytes = contents(self.sends.count, message.len);
        // SAFETY: the source is new, and as long as the message.
        unsafe { source.at(0).copy_from(bytes.as_ptr(), bytes.len()) };
        self.sends.push(message, source);
        let target = Memory::new(message.pooled_target.then_some(&peer.pool), message.len);
        peer.receives.push(message, target);
    }

    pub fn is_finished(&self) -> bool {
        self.sends.transfers.is_empty() && self.receives.transfers.is_empty() && self.flushed
    }

    /// Tries each kind of work once, and says whether any moved.
    pub fn step(&mut self) -> Result<bool, LinkError> {
        let moved = self.send()? | self.take()? | self.finish_send()? | self.finish_receive()?;
        let was_flushed = std::mem::replace(&mut self.flushed, self.link.flush()?);
        Ok(moved || self.flushed && !was_flushed)
    }

    pub fn send(&mut self) -> Result<bool, LinkError> {
        let mut transfers = self.sends.transfers.iter_mut();
        let Some(send) = transfers.find(|send| !send.is_moved()) else { return Ok(false) };
        let Message { may_lend, usage, .. } = send.message;
        let (start, len) = (send.memory.at(send.moved), send.message.len - send.moved);
        let pooled = locate(&mut self.locator, start, len, send.message.pooled_source);
        let mut outgoing = Outgoing::new(stamp(send.number), start, len);
        (outgoing.pooled, outgoing.may_lend, outgoing.usage) = (pooled, may_lend, usage);
        // SAFETY: the source is kept until its ticket is done or the link is dropped.
        let Some(moved) = unsafe { self.link.send(&outgoing) }? else { return Ok(false) };
        assert!(moved.len == len || moved.len < len && moved.len.is_multiple_of(GRAIN));
        send.record(moved.len, moved.ticket, &mut self.sends.last_ticket);
        self.flushed = false;
        Ok(true)
    }

    fn finish_send(&mut self) -> Result<bool, LinkError> {
        match self.sends.transfers.front() {
            Some(send) if send.is_moved() && self.link.send_is_done(send.ticket)? => {
                let unchanged = send.memory.snapshot() == contents(send.number, send.message.len);
                assert!(unchanged, "the link changed the source of {:?}", send.message);
                send.memory.poison();
                Ok(self.sends.transfers.pop_front().is_some())
            }
            _ => Ok(false),
        }
    }

    pub fn take(&mut self) -> Result<bool, LinkError> {
        let mut transfers = self.receives.transfers.iter_mut();
        let Some(receive) = transfers.find(|it| !it.is_moved()) else { return Ok(false) };
        let Some(incoming) = self.link.peek()? else { return Ok(false) };
        let (message, start) = (receive.message, receive.memory.at(receive.moved));
        let rest = message.len - receive.moved;
        assert_eq!(incoming.stamp, stamp(receive.number));
        assert!(incoming.len <= rest && self.left.is_none_or(|left| left == incoming.len));
        let room = rest.min(message.bite);
        let is_whole_or_grains = |len: usize| {
            len == incoming.len || (GRAIN..incoming.len).contains(&len) && len.is_multiple_of(GRAIN)
        };
        let turn = (receive.calls.len() + receive.number).is_multiple_of(2);
        let (len, ticket) =
            if message.taking == Taking::View || message.taking == Taking::Both && turn {
                let Some(view) = self.link.view()? else { return Ok(false) };
                assert!(is_whole_or_grains(view.len()), "a view of {} of {incoming:?}", view.len());
                let len = view.len().min(room);
                // SAFETY: the view is readable until the next call, and the target has room.
                unsafe { start.copy_from(view.cast(), len) };
                self.link.consume(len)?;
                (len, DONE)
            } else {
                let mut target = Target::at(start, room);
                target.pooled = locate(&mut self.locator, start, room, message.pooled_target);
                target.is_streaming = room % 3 == 0;
                // SAFETY: the target is kept until its ticket is done or the link is dropped.
                let moved = unsafe { self.link.read(&target) }?;
                let Some(moved) = moved else { return Ok(false) };
                assert!(moved.len <= room.min(incoming.len));
                assert!(
                    moved.len == room || is_whole_or_grains(moved.len),
                    "{moved:?} of {incoming:?}"
                );
                (moved.len, moved.ticket)
            };
        self.left = Some(incoming.len - len).filter(|&left| left > 0);
        receive.record(len, ticket, &mut self.receives.last_ticket);
        Ok(true)
    }

    fn finish_receive(&mut self) -> Result<bool, LinkError> {
        match self.receives.transfers.front() {
            Some(receive) if receive.is_moved() && self.link.read_is_done(receive.ticket)? => {
                let Transfer { number, message, .. } = *receive;
                let (got, sent) = (receive.memory.snapshot(), contents(number, message.len));
                assert!(
                    got == sent,
                    "message {number} differs from byte {:?}: {message:?}",
                    got.iter().zip(sent).position(|(got, sent)| got != sent)
                );
                Ok(self.receives.transfers.pop_front().is_some())
            }
            _ => Ok(false),
        }
    }
}

fn locate(locator: &mut Locator, start: *mut u8, len: usize, pooled: bool) -> Option<Location> {
    let location = locator.locate(start, len);
    assert_eq!(location.is_some(), pooled);
    location
}

/// Polls the ends' links, and says whether any woke the sleeper.
pub fn sleep(ends: &[&mut End], timeout: Duration) -> bool {
    let mut fds = Vec::new();
    ends.iter().for_each(|end| end.link.interest(&mut fds));
    let timeout = Timespec::try_from(timeout).unwrap();
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout))).unwrap() > 0
}

/// Works as the engine does, sleeping when nothing moves, until `stop` or an error.
/// `stop` is told whether the last sleep ran out undisturbed.
pub fn work_until(
    ends: &mut [&mut End],
    stop: impl Fn(&[&mut End], bool) -> bool,
) -> Result<(), LinkError> {
    let step = |ends: &mut [&mut End]| {
        ends.iter_mut().try_fold(false, |moved, end| Ok::<_, LinkError>(end.step()? | moved))
    };
    let (mut last_move, mut quiet) = (Instant::now(), false);
    while !stop(ends, quiet) {
        let mut moved = step(ends)?;
        quiet = false;
        if !moved {
            ends.iter_mut().try_for_each(|end| end.link.arm())?;
            moved = step(ends)?;
            quiet = !moved && !sleep(ends, NAP);
            ends.iter_mut().try_for_each(|end| end.link.disarm())?;
        }
        if moved {
            last_move = Instant::now();
        }
        assert!(last_move.elapsed() < PATIENCE, "nothing moves");
    }
    Ok(())
}

/// Does all of the ends' work.
pub fn finish(ends: &mut [&mut End]) -> Result<(), LinkError> {
    work_until(ends, |ends, _| ends.iter().all(|end| end.is_finished()))
}

/// Does as much of one end's work as it can without its peer.
pub fn stall(end: &mut End) {
    work_until(&mut [end], |_, quiet| quiet).unwrap();
}

/// Sends `messages` back to back, and checks that they arrive.
pub fn check(from: &mut End, to: &mut End, messages: impl IntoIterator<Item = Message>) {
    messages.into_iter().for_each(|message| from.tell(to, message));
    finish(&mut [from, to]).unwrap();
}
