//! What every kind of call hands to the engine: what to do, and on which memory.

use std::sync::Arc;

use bytemuck::Pod;
use ibcomm_staging::internal::{Device, DevicePtr, RawStream, StreamHandle};

use crate::call::{Content, Operation};
use crate::{DeviceError, Error, Result};

/// The elements in each rank's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counts<'a> {
    Even,
    Uneven(&'a [usize]),
    /// Those sent to each rank, and those received from each.
    Pairs(&'a [usize], &'a [usize]),
}

/// The other end of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub(crate) peer: usize,
    pub(crate) tag: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Task<'a> {
    Collective(Operation, Counts<'a>),
    /// A send of the input, a receive into the output, or both.
    Messages {
        to: Option<Address>,
        from: Option<Address>,
    },
}

impl Task<'_> {
    /// How many collectives, sends and receives it is made of.
    #[inline]
    pub(crate) fn parts(&self) -> usize {
        1 + usize::from(matches!(self, Self::Messages { to: Some(_), from: Some(_) }))
    }

    #[inline]
    pub(crate) fn even(operation: Operation) -> Self {
        Self::Collective(operation, Counts::Even)
    }

    #[inline]
    pub(crate) fn messages(to: Option<(usize, u32)>, from: Option<(usize, u32)>) -> Self {
        let address = |(peer, tag)| Address { peer, tag };
        Self::Messages { to: to.map(address), from: from.map(address) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ElementType {
    pub(crate) content: Content,
    pub(crate) size: usize,
}

impl ElementType {
    #[inline]
    pub(crate) fn of<T: Pod>() -> Self {
        Self { content: Content::of::<T>(), size: size_of::<T>() }
    }
}

/// The first bytes of a call's input and output.
#[derive(Clone)]
pub(crate) enum Memory {
    Host([*mut u8; 2]),
    Device([DevicePtr; 2], Arc<dyn Device>, StreamHandle),
}

/// A call's input and output, which are the same or do not overlap.
#[derive(Clone)]
pub(crate) struct Operands {
    pub(crate) memory: Memory,
    pub(crate) bytes: [usize; 2],
    pub(crate) element: ElementType,
    pub(crate) in_place: bool,
}

impl Operands {
    pub(crate) fn none() -> Self {
        Self::on_host([std::ptr::from_ref::<[[u8; 0]]>(&[])])
    }

    /// The first buffer is the input and the last the output.
    #[inline]
    pub(crate) fn on_host<T: Pod, const N: usize>(buffers: [*const [T]; N]) -> Self {
        let buffers = [buffers[0], buffers[N - 1]];
        Self {
            memory: Memory::Host(buffers.map(|buffer| buffer.cast::<u8>().cast_mut())),
            bytes: buffers.map(|buffer| buffer.len() * size_of::<T>()),
            element: ElementType::of::<T>(),
            in_place: N == 1,
        }
    }

    /// As [`on_host`](Self::on_host). Raw handles can name what Rust's borrows would have ruled out.
    pub(crate) fn on_device<T: Pod, B, const N: usize>(
        stream: &dyn RawStream<B>,
        buffers: [Result<(DevicePtr, usize), DeviceError>; N],
    ) -> Result<Self> {
        let mut buffers = buffers.into_iter();
        let input = buffers.next().transpose()?.unwrap_or_default();
        let output = buffers.next().transpose()?.unwrap_or(input);
        let in_place = input == output;
        let end = |(start, bytes): (DevicePtr, usize)| start.offset.saturating_add(bytes as u64);
        let overlaps = input.0.object == output.0.object
            && input.0.offset.max(output.0.offset) < end(input).min(end(output));
        if overlaps && !in_place {
            return Err(Error::invalid("the input and the output overlap, but are not the same"));
        }
        let element = ElementType::of::<T>();
        let alignment = element.content.0.map_or(1, |known| known.size() as u64);
        if [input, output].iter().any(|(start, bytes)| *bytes > 0 && start.offset % alignment != 0)
        {
            return Err(Error::invalid(format_args!(
                "the device memory is not aligned to its elements of {alignment} bytes"
            )));
        }
        let memory = Memory::Device([input.0, output.0], stream.device()?, stream.handle());
        Ok(Self { memory, bytes: [input.1, output.1], element, in_place })
    }

    /// The input (0) or the output (1) alone, as both.
    #[inline]
    pub(crate) fn only(&self, which: usize) -> Self {
        let mut only = self.clone();
        match &mut only.memory {
            Memory::Host(starts) => *starts = [starts[which]; 2],
            Memory::Device(starts, ..) => *starts = [starts[which]; 2],
        }
        Self { bytes: [self.bytes[which]; 2], in_place: true, ..only }
    }
}
