//! Work requests for a send queue.

use ibverbs_sys::{self as sys, ibv_send_flags as flags, ibv_wr_opcode as opcode};

/// Bytes of this process that a request reads or writes.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Span(sys::ibv_sge);

impl Span {
    /// `len` bytes at `start`, in the region with this local key. Inline requests ignore the key.
    /// Leave out an empty span: some adapters take a length of zero for 2 GiB.
    #[inline]
    pub fn new(start: *const u8, len: u32, key: u32) -> Self {
        Self(sys::ibv_sge { addr: start.expose_provenance() as u64, length: len, lkey: key })
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Its address in the peer's process.
    pub address: u64,
    /// The remote key of its region.
    pub key: u32,
}

/// What a request does with its spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Sends them into the peer's oldest receive.
    Send,
    /// Writes them to the peer's memory, unnoticed.
    Write(Remote),
    /// Writes them to the peer's memory, then completes its oldest receive with a value.
    WriteWithImmediate(Remote, u32),
    /// Fills them from the peer's memory.
    Read(Remote),
}

/// A work request for [`QueuePair::post`](crate::QueuePair::post).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    /// Comes back in its completion.
    pub id: u64,
    /// What it does.
    pub operation: Operation,
    /// The local bytes, in order.
    pub spans: &'a [Span],
    /// Whether success makes a completion. Its place in the queue is free again only once its own
    /// completion, or a later one, has been polled.
    pub signalled: bool,
    /// Whether posting copies the bytes, which then need not be registered.
    pub inline: bool,
}

impl<'a> Request<'a> {
    /// A signalled request that is not inline.
    #[inline]
    pub fn new(id: u64, operation: Operation, spans: &'a [Span]) -> Self {
        Self { id, operation, spans, signalled: true, inline: false }
    }

    #[inline]
    pub(crate) fn to_raw(self) -> sys::ibv_send_wr {
        let (opcode, remote, immediate) = match self.operation {
            Operation::Send => (opcode::IBV_WR_SEND, None, 0),
            Operation::Write(to) => (opcode::IBV_WR_RDMA_WRITE, Some(to), 0),
            Operation::WriteWithImmediate(to, value) => {
                (opcode::IBV_WR_RDMA_WRITE_WITH_IMM, Some(to), value)
            }
            Operation::Read(from) => (opcode::IBV_WR_RDMA_READ, Some(from), 0),
        };
        let flag = |wanted: bool, flag: flags| if wanted { flag.0 } else { 0 };
        let mut raw = sys::ibv_send_wr {
            wr_id: self.id,
            sg_list: self.spans.as_ptr().cast_mut().cast(),
            num_sge: span_count(self.spans),
            opcode,
            send_flags: flag(self.signalled, flags::IBV_SEND_SIGNALED)
                | flag(self.inline, flags::IBV_SEND_INLINE),
            ..Default::default()
        };
        raw.__bindgen_anon_1.imm_data = immediate.to_be();
        if let Some(Remote { address, key }) = remote {
            raw.wr.rdma.remote_addr = address;
            raw.wr.rdma.rkey = key;
        }
        raw
    }
}

/// A count too large for C stays too large, so that the provider refuses it.
#[inline]
pub(crate) fn span_count(spans: &[Span]) -> i32 {
    spans.len().try_into().unwrap_or(i32::MAX)
}
