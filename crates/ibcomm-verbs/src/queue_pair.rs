//! Reliable connections.

use std::hash::{BuildHasher, RandomState};
use std::net::Ipv6Addr;
use std::{io, ptr};

use ibverbs_sys::{
    self as sys, ibv_access_flags as access, ibv_qp_attr_mask as mask, ibv_qp_state as state,
};

use crate::completion::queue_bytes;
use crate::device::Raw;
use crate::error::check;
use crate::request::span_count;
use crate::{Choice, CompletionQueue, Gid, LinkLayer, ProtectionDomain, Request, Span, VerbsError};

/// A packet is sent again after 4.096 µs × 2¹⁷, about half a second.
const ACK_TIMEOUT: u8 = 17;
/// A silent peer fails a request after about four seconds. Soft-RoCE takes seven to mean for ever.
const RETRIES: u8 = 6;
/// Seven means for ever: a peer that has posted no receive is only late.
const NOT_READY_RETRIES: u8 = 7;
/// The code for a pause of 0.64 ms between those tries.
const NOT_READY_PAUSE: u8 = 12;
const MOST_READS: u32 = 16;
/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;

/// The sizes of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueSizes {
    /// Requests in the send queue.
    pub sends: u32,
    /// Requests in the receive queue.
    pub receives: u32,
    /// Spans in a request of the send queue.
    pub send_spans: u32,
    /// Spans in a receive.
    pub receive_spans: u32,
    /// Bytes in an inline request. No query tells the limit, so this one is only a wish.
    pub inline_bytes: u32,
}

impl QueueSizes {
    /// Queues of these depths, with one span to a request and nothing inline.
    pub fn new(sends: u32, receives: u32) -> Self {
        Self { sends, receives, send_spans: 1, receive_spans: 1, inline_bytes: 0 }
    }

    /// At least the memory that an adapter locks for these queues.
    fn locked_bytes(self) -> usize {
        let entry = |spans: u32| size_of::<Span>() * spans as usize;
        let send = entry(self.send_spans).max(self.inline_bytes as usize);
        queue_bytes(self.sends, send) + queue_bytes(self.receives, entry(self.receive_spans))
    }
}

/// How the network should treat a connection's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Service {
    /// On RoCE v2, the IP header's DSCP and ECN bits.
    pub traffic_class: u8,
    /// The service level, from 0 to 15.
    pub service_level: u8,
}

/// What a peer needs in order to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    gid: Ipv6Addr,
    number: u32,
    first_packet: u32,
    lid: u16,
    /// As `ibv_mtu` counts it.
    mtu: u8,
    reads_served: u8,
    global: bool,
}

impl Endpoint {
    /// The length of an endpoint in bytes.
    pub const BYTES: usize = 30;
    const VERSION: u8 = 1;

    /// A form that means the same on every host.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&[
            Self::VERSION,
            self.mtu,
            self.reads_served,
            self.global.into(),
        ]);
        bytes[4..8].copy_from_slice(&self.number.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.first_packet.to_le_bytes());
        bytes[12..14].copy_from_slice(&self.lid.to_le_bytes());
        bytes[14..].copy_from_slice(&self.gid.octets());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and nothing else.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[version, mtu, reads_served, global], rest) = bytes.split_first_chunk()?;
        let (&number, rest) = rest.split_first_chunk()?;
        let (&first_packet, rest) = rest.split_first_chunk()?;
        let (&lid, gid) = rest.split_first_chunk()?;
        let endpoint = Self {
            gid: <[u8; 16]>::try_from(gid).ok()?.into(),
            number: u32::from_le_bytes(number),
            first_packet: u32::from_le_bytes(first_packet),
            lid: u16::from_le_bytes(lid),
            mtu,
            reads_served,
            global: global != 0,
        };
        let valid = version == Self::VERSION
            && (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&mtu.into())
            && endpoint.number | endpoint.first_packet <= NUMBER_MASK;
        valid.then_some(endpoint)
    }
}

type Post<R> = unsafe extern "C" fn(*mut sys::ibv_qp, *mut R, *mut *mut R) -> i32;

/// One end of a reliable connection. Once it is dropped, the adapter has stopped using the memory
/// of its requests.
///
/// Posting takes `&mut self`, so that one owner can count what is outstanding:
///
/// ```compile_fail,E0596
/// fn shared(pair: &ibcomm_verbs::QueuePair) {
///     let _ = pair.post_empty_receives(0, 1);
/// }
/// ```
#[derive(Debug)]
pub struct QueuePair {
    raw: Raw<sys::ibv_qp>,
    post_send: Post<sys::ibv_send_wr>,
    post_receive: Post<sys::ibv_recv_wr>,
    inline_bytes: u32,
    port: u8,
    gid: Gid,
    endpoint: Endpoint,
    _queue: CompletionQueue,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Makes a queue pair on a port of this device. Both of its queues complete into `queue`.
    /// Receives may be posted at once, and other requests once it is connected.
    pub fn queue_pair(
        &self,
        choice: &Choice,
        queue: &CompletionQueue,
        sizes: QueueSizes,
    ) -> Result<QueuePair, VerbsError> {
        let (context, action) = (self.context(), "make a queue pair");
        let limits = context.limits();
        context.expect_same(queue.context(), "use a completion queue")?;
        context.within("requests", sizes.sends.max(sizes.receives), limits.requests, action)?;
        context.within("spans", sizes.send_spans.max(sizes.receive_spans), limits.spans, action)?;
        if choice.port.device != context.name() {
            let cause = io::Error::other(format!("the port is {}", choice.port.name()));
            return Err(VerbsError::call(action, context.name(), cause));
        }
        let post_send = context.require(context.operations().post_send)?;
        let post_receive = context.require(context.operations().post_recv)?;
        let (raw, inline_bytes) = self.create(queue, sizes)?;
        let endpoint = Endpoint {
            gid: choice.gid.address,
            // SAFETY: the queue pair has just been made.
            number: unsafe { (*raw.get()).qp_num },
            // Late packets for an earlier owner of the number must not fit this connection.
            first_packet: RandomState::new().hash_one(()) as u32 & NUMBER_MASK,
            lid: choice.port.lid,
            mtu: (choice.port.mtu.clamp(256, 4096) / 128).ilog2() as u8,
            reads_served: limits.reads_served.min(MOST_READS) as u8,
            global: choice.port.link_layer == LinkLayer::Ethernet || choice.port.needs_global_route,
        };
        let mut pair = QueuePair {
            raw,
            post_send,
            post_receive,
            inline_bytes,
            port: choice.port.number,
            gid: choice.gid,
            endpoint,
            _queue: queue.clone(),
            domain: self.clone(),
        };
        pair.initialize()?;
        Ok(pair)
    }

    /// Halves the inline size until the device accepts it.
    fn create(
        &self,
        queue: &CompletionQueue,
        mut sizes: QueueSizes,
    ) -> Result<(Raw<sys::ibv_qp>, u32), VerbsError> {
        loop {
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: queue.raw(),
                recv_cq: queue.raw(),
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    max_send_wr: sizes.sends,
                    max_recv_wr: sizes.receives,
                    max_send_sge: sizes.send_spans,
                    max_recv_sge: sizes.receive_spans,
                    max_inline_data: sizes.inline_bytes,
                },
                ..Default::default()
            };
            // SAFETY: the domain and the queue are alive, and share a context.
            match Raw::new(unsafe { sys::ibv_create_qp(self.raw(), &mut wanted) }) {
                Some(raw) => return Ok((raw, wanted.cap.max_inline_data.min(sizes.inline_bytes))),
                None if sizes.inline_bytes > 0 => sizes.inline_bytes /= 2,
                None => {
                    let (device, bytes) = (self.context().name(), sizes.locked_bytes());
                    return Err(VerbsError::locking("make a queue pair", device, bytes));
                }
            }
        }
    }
}

impl QueuePair {
    /// What the peer passes to [`connect`](Self::connect).
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// The most bytes in an inline request.
    #[inline]
    pub fn inline_bytes(&self) -> usize {
        self.inline_bytes as usize
    }

    fn initialize(&mut self) -> Result<(), VerbsError> {
        let attributes = sys::ibv_qp_attr {
            qp_state: state::IBV_QPS_INIT,
            port_num: self.port,
            // Each region's own access decides.
            qp_access_flags: (access::IBV_ACCESS_REMOTE_READ | access::IBV_ACCESS_REMOTE_WRITE).0,
            ..Default::default()
        };
        let set = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
        self.modify("from RESET to INIT", attributes, set, || "partition key index 0".into())
    }

    /// Connects to `peer`, with the smaller MTU of the two ports. Post nothing but receives until
    /// the peer has connected too.
    pub fn connect(&mut self, peer: &Endpoint, service: Service) -> Result<(), VerbsError> {
        self.start_receiving(peer, service)?;
        let issued = self.domain.context().limits().reads_issued;
        let reads = issued.min(peer.reads_served.into()) as u8;
        let attributes = sys::ibv_qp_attr {
            qp_state: state::IBV_QPS_RTS,
            sq_psn: self.endpoint.first_packet,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: NOT_READY_RETRIES,
            max_rd_atomic: reads,
            ..Default::default()
        };
        let set = mask::IBV_QP_SQ_PSN
            | mask::IBV_QP_TIMEOUT
            | mask::IBV_QP_RETRY_CNT
            | mask::IBV_QP_RNR_RETRY
            | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify("from RTR to RTS", attributes, set, || format!("{reads} reads at once"))
    }

    fn start_receiving(&mut self, peer: &Endpoint, service: Service) -> Result<(), VerbsError> {
        let Service { traffic_class, service_level } = service;
        if service_level > 15 {
            let cause = io::Error::other(format!("service level {service_level} is not 0 to 15"));
            return Err(self.refused("connect a queue pair", cause));
        }
        let (own, gid) = (self.endpoint, self.gid);
        let (mtu, global) = (own.mtu.min(peer.mtu), own.global || peer.global);
        let route = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: peer.gid.octets() },
            flow_label: 0,
            sgid_index: gid.index,
            hop_limit: u8::MAX,
            traffic_class,
        };
        let attributes = sys::ibv_qp_attr {
            qp_state: state::IBV_QPS_RTR,
            path_mtu: mtu.into(),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            max_dest_rd_atomic: own.reads_served,
            min_rnr_timer: NOT_READY_PAUSE,
            ah_attr: sys::ibv_ah_attr {
                grh: if global { route } else { Default::default() },
                is_global: global.into(),
                dlid: peer.lid,
                sl: service_level,
                port_num: self.port,
                ..Default::default()
            },
            ..Default::default()
        };
        let set = mask::IBV_QP_AV
            | mask::IBV_QP_PATH_MTU
            | mask::IBV_QP_DEST_QPN
            | mask::IBV_QP_RQ_PSN
            | mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | mask::IBV_QP_MIN_RNR_TIMER;
        self.modify("from INIT to RTR", attributes, set, || {
            let path = match global {
                true => format!("{gid} to {}", peer.gid.to_canonical()),
                false => format!("LID {} to LID {}", own.lid, peer.lid),
            };
            let mtu = 128 << mtu;
            format!(
                "{path}, MTU {mtu}, traffic class {traffic_class}, service level {service_level}"
            )
        })
    }

    /// Moves it to the error state. It stops serving its peer, and each request that is
    /// outstanding soon completes as [flushed](crate::RequestError::is_flush).
    pub fn fail(&mut self) -> Result<(), VerbsError> {
        let attributes = sys::ibv_qp_attr { qp_state: state::IBV_QPS_ERR, ..Default::default() };
        self.modify("to ERR", attributes, mask(0), || "no attributes".into())
    }

    fn modify(
        &mut self,
        transition: &'static str,
        mut attributes: sys::ibv_qp_attr,
        set: mask,
        describe: impl FnOnce() -> String,
    ) -> Result<(), VerbsError> {
        let set = (set | mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check(unsafe { sys::ibv_modify_qp(self.raw.get(), &mut attributes, set) }).map_err(|cause| {
            let remedy = match cause.raw_os_error() {
                Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH) => {
                    "; this GID has no route to the peer's: choose ports and GIDs on one network"
                }
                Some(libc::ENODATA | libc::ENODEV) => {
                    "; the GID has gone: check that its interface still has its address"
                }
                _ => "",
            };
            let port = format!("{}:{}", self.domain.context().name(), self.port);
            VerbsError::Transition { port, transition, attributes: describe(), cause, remedy }
        })
    }

    /// Posts a request to the send queue.
    ///
    /// # Safety
    ///
    /// An inline request's spans must be readable during the call. Any other's belong to the
    /// adapter until it or a later request has completed, or the queue pair is dropped: they must
    /// not be changed, nor, for a read, be looked at or be behind a reference.
    ///
    /// ```compile_fail,E0133
    /// fn post(pair: &mut ibcomm_verbs::QueuePair, request: &ibcomm_verbs::Request) {
    ///     let _ = pair.post(request);
    /// }
    /// ```
    #[inline]
    pub unsafe fn post(&mut self, request: &Request<'_>) -> Result<(), VerbsError> {
        let (mut raw, mut refused) = (request.to_raw(), ptr::null_mut());
        // SAFETY: the request outlives the call, and the caller vouches for its spans.
        check(unsafe { (self.post_send)(self.raw.get(), &mut raw, &mut refused) })
            .map_err(|cause| self.refused("post to a send queue", cause))
    }

    /// Posts room for one of the peer's sends.
    ///
    /// # Safety
    ///
    /// The spans belong to the adapter until the receive has completed or the queue pair is
    /// dropped: they must not be used, nor be behind a reference.
    pub unsafe fn post_receive(&mut self, id: u64, spans: &[Span]) -> Result<(), VerbsError> {
        let mut raw = sys::ibv_recv_wr {
            wr_id: id,
            next: ptr::null_mut(),
            sg_list: spans.as_ptr().cast_mut().cast(),
            num_sge: span_count(spans),
        };
        // SAFETY: the caller vouches for the spans.
        unsafe { self.post_receives(&mut raw) }
    }

    /// Posts `count` receives with no room, which is all that a write with an immediate needs.
    pub fn post_empty_receives(&mut self, id: u64, mut count: usize) -> Result<(), VerbsError> {
        const BATCH: usize = 16;
        let mut batch = [sys::ibv_recv_wr { wr_id: id, ..Default::default() }; BATCH];
        let first = batch.as_mut_ptr();
        while count > 0 {
            let len = count.min(BATCH);
            // SAFETY: the list stays within `batch`, and names no memory.
            unsafe {
                (1..len).for_each(|index| (*first.add(index - 1)).next = first.add(index));
                (*first.add(len - 1)).next = ptr::null_mut();
                self.post_receives(first)?;
            }
            count -= len;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `list` must be a valid list, whose spans are as [`post_receive`](Self::post_receive) asks.
    unsafe fn post_receives(&mut self, list: *mut sys::ibv_recv_wr) -> Result<(), VerbsError> {
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the caller vouches for the list.
        check(unsafe { (self.post_receive)(self.raw.get(), list, &mut refused) })
            .map_err(|cause| self.refused("post to a receive queue", cause))
    }

    fn refused(&self, action: &'static str, cause: io::Error) -> VerbsError {
        VerbsError::call(action, self.domain.context().name(), cause)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: this is the queue pair's only owner.
        unsafe { sys::ibv_destroy_qp(self.raw.get()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_valid_endpoint_is_read() {
        let endpoint = Endpoint {
            gid: "::ffff:192.0.2.7".parse().unwrap(),
            number: 0x12_3456,
            first_packet: NUMBER_MASK,
            lid: 0xbeef,
            mtu: 5,
            reads_served: 16,
            global: true,
        };
        let bytes = endpoint.to_bytes();
        assert_eq!(Endpoint::from_bytes(&bytes), Some(endpoint));
        assert!((0..bytes.len()).all(|len| Endpoint::from_bytes(&bytes[..len]).is_none()));
        assert_eq!(Endpoint::from_bytes(&[&bytes[..], &[0]].concat()), None);
        for (index, value) in [(0, 2), (1, 0), (1, 6), (7, 1), (11, 1)] {
            let mut bad = bytes;
            bad[index] = value;
            assert_eq!(Endpoint::from_bytes(&bad), None, "byte {index}");
        }
    }
}
