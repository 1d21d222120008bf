//! Making a link's queues, and connecting them.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use ibcomm_verbs::{Endpoint, QueueSizes, Remote, Service};

use super::connection::{Connection, Depths, Queues};
use super::memory::LinkMemory;
use super::wire::{MAX_PAYLOAD, MAX_WINDOW, frame_size};
use super::{Port, VerbsLink, adapter};
use crate::LinkError;
use crate::link::LinkSocket;

/// Changes with the frames' layout. It also tells apart hosts of different byte order.
const VERSION: u16 = 1;
/// A header and a small payload. Larger requests cost more to post than the DMA that they save.
const INLINE_BYTES: u32 = 256;
const MIN_WINDOW: usize = 4;

/// An address is this, then the queue pair's endpoint.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    version: u16,
    window: u16,
    slots_key: u32,
    slots_address: u64,
}

/// One end of a link that has yet to learn its peer's address.
pub struct PendingLink {
    queues: Queues,
    endpoint: Endpoint,
    service: Service,
    window: usize,
    max_message: usize,
}

impl PendingLink {
    pub(super) fn new(port: &Port) -> Result<Self, LinkError> {
        let (context, info) = (port.domain.context(), &port.choice.port);
        let max_message = info.max_message as usize;
        let fits = |&window: &usize| {
            let Depths { sends, receives } = Depths::for_window(window);
            sends.max(receives) <= info.limits.requests as usize
                && sends + receives <= info.limits.completions as usize
                && max_message >= frame_size(MAX_PAYLOAD)
        };
        let window = (MIN_WINDOW..=MAX_WINDOW).rev().find(fits).ok_or_else(|| {
            LinkError::Adapter(format!("the queues of {port} are too small for a link").into())
        })?;
        let depths = Depths::for_window(window);
        let mut sizes = QueueSizes::new(depths.sends as u32, depths.receives as u32);
        sizes.send_spans = 2;
        sizes.inline_bytes = INLINE_BYTES;

        let memory = LinkMemory::new(&port.domain)?;
        let channel = context.completion_channel().map_err(adapter)?;
        let completions = context
            .completion_queue(sizes.sends + sizes.receives, Some(&channel))
            .map_err(adapter)?;
        let pair = port.domain.queue_pair(&port.choice, &completions, sizes).map_err(adapter)?;
        let endpoint = pair.endpoint();
        let queues = Queues::new(pair, completions, channel, memory, depths).map_err(adapter)?;
        Ok(Self { queues, endpoint, service: port.service, window, max_message })
    }

    /// What the peer passes to [`connect`](Self::connect). It is under 256 bytes.
    pub fn address(&self) -> Vec<u8> {
        let Remote { address: slots_address, key: slots_key } = self.queues.memory.slots.remote();
        let window = self.window as u16;
        let greeting = Greeting { version: VERSION, window, slots_key, slots_address };
        encode(greeting, &self.endpoint)
    }

    /// Connects to the end that gave `peer_address`. Neither may send until both have connected.
    ///
    /// `socket` is a stream to the same peer, on which nothing more is sent once the link is in
    /// use. Its end-of-file says that the peer has gone, and the link shuts it down when it ends.
    pub fn connect(
        mut self,
        peer_address: &[u8],
        socket: LinkSocket,
    ) -> Result<VerbsLink, LinkError> {
        let (greeting, endpoint) = parse(peer_address)
            .ok_or(LinkError::Protocol("not a verbs address of this version"))?;
        self.queues.connect(&endpoint, self.service).map_err(adapter)?;
        let slots = Remote { address: greeting.slots_address, key: greeting.slots_key };
        let window = self.window.min(greeting.window.into());
        Ok(VerbsLink::new(Connection::new(self.queues, slots, socket), window, self.max_message))
    }
}

fn encode(greeting: Greeting, endpoint: &Endpoint) -> Vec<u8> {
    [bytemuck::bytes_of(&greeting), &endpoint.to_bytes()].concat()
}

fn parse(address: &[u8]) -> Option<(Greeting, Endpoint)> {
    let (greeting, endpoint) = address.split_at_checked(size_of::<Greeting>())?;
    let greeting: Greeting = bytemuck::pod_read_unaligned(greeting);
    let valid = greeting.version == VERSION && usize::from(greeting.window) >= MIN_WINDOW;
    valid.then_some((greeting, Endpoint::from_bytes(endpoint)?))
}

impl fmt::Debug for PendingLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PendingLink").field(&self.endpoint).finish()
    }
}

#[cfg(any(test, feature = "_fuzz"))]
pub(crate) mod fuzz {
    use super::*;

    /// A peer's address. One that is accepted leaves a usable window, and survives a round trip.
    pub fn verbs_address(bytes: &[u8]) {
        let Some((greeting, endpoint)) = parse(bytes) else { return };
        assert!(usize::from(greeting.window) >= MIN_WINDOW);
        let again = encode(greeting, &endpoint);
        assert!(again.len() == bytes.len() && again.starts_with(&bytes[..size_of::<Greeting>()]));
        assert_eq!(parse(&again).map(|(_, endpoint)| endpoint), Some(endpoint));
    }

    /// Valid inputs for [`verbs_address`].
    pub fn verbs_address_seeds() -> Vec<Vec<u8>> {
        let seed = |(window, mtu, is_global): (usize, u8, u8)| {
            let window = window as u16;
            let greeting = Greeting { version: VERSION, window, slots_key: 7, slots_address: 4096 };
            let mut endpoint = [0; Endpoint::BYTES];
            endpoint[..5].copy_from_slice(&[1, mtu, 16, is_global, 42]);
            encode(greeting, &Endpoint::from_bytes(&endpoint).expect("a valid endpoint"))
        };
        [(MIN_WINDOW, 1, 0), (MAX_WINDOW, 5, 1)].map(seed).into()
    }

    #[test]
    fn only_usable_addresses_are_accepted() {
        assert!(verbs_address_seeds().iter().all(|seed| parse(seed).is_some()));
        crate::fuzz::check(verbs_address, &verbs_address_seeds(), 3000);
    }
}
