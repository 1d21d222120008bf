//! What every kind of call hands to the engine: what to do, and on which memory.

use std::sync::Arc;

use bytemuck::Pod;
use ibcomm_staging::internal::{Device, DevicePtr, RawStream, StreamHandle};

use crate::call::{Content, Operation};
use crate::{DataType, DeviceError, Error, Result};

/// The elements in each rank's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counts<'a> {
    /// All parts are equal.
    Even,
    /// One for each rank.
    Uneven(&'a [usize]),
    /// Those sent to each rank, and those received from each.
    Pairs(&'a [usize], &'a [usize]),
}

/// The other end of a message.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub(crate) peer: usize,
    pub(crate) tag: u32,
}

/// What a call does.
#[derive(Clone, Copy, Debug)]
pub enum Task<'a> {
    /// Something that all ranks take part in.
    Collective(Operation, Counts<'a>),
    /// A send of the input, a receive into the output, or both.
    Messages {
        /// Where the input goes.
        to: Option<Address>,
        /// Where the output comes from.
        from: Option<Address>,
    },
}

impl Task<'_> {
    /// How many collectives, sends and receives it is made of.
    #[inline]
    pub(crate) fn parts(&self) -> usize {
        1 + usize::from(matches!(self, Self::Messages { to: Some(_), from: Some(_) }))
    }

    /// A collective whose parts, if it has any, are equal.
    #[inline]
    pub fn even(operation: Operation) -> Self {
        Self::Collective(operation, Counts::Even)
    }

    /// Each end is a rank and a tag.
    #[inline]
    pub fn messages(to: Option<(usize, u32)>, from: Option<(usize, u32)>) -> Self {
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

    #[inline]
    pub(crate) fn known_as(data_type: Option<DataType>) -> Self {
        Self { content: Content(data_type), size: data_type.map_or(1, DataType::size) }
    }

    /// Whether two ranges, each an object, a start and a length in bytes, make a call in place. Raw
    /// ones can name what Rust's borrows would have ruled out.
    #[inline]
    fn check(self, [input, output]: [(u64, u64, usize); 2]) -> Result<bool> {
        let end = |(_, start, bytes): (u64, u64, usize)| start.saturating_add(bytes as u64);
        let overlaps = input.0 == output.0 && input.1.max(output.1) < end(input).min(end(output));
        if overlaps && input != output {
            return Err(Error::invalid("the input and the output overlap, but are not the same"));
        }
        let size = self.content.0.map_or(1, DataType::size);
        for (_, start, bytes) in [input, output].into_iter().filter(|range| range.2 > 0) {
            let fault = match () {
                () if bytes > isize::MAX as usize => "is too long for",
                () if start as usize & (size - 1) != 0 => "is not aligned to",
                () if bytes & (size - 1) != 0 => "does not hold a whole number of",
                () => continue,
            };
            return Err(Error::invalid(format_args!(
                "the memory {fault} its elements of {size} bytes"
            )));
        }
        Ok(input == output)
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

    /// Host memory of a binding's.
    #[inline]
    pub(crate) fn at_addresses(element: ElementType, ranges: [*const [u8]; 2]) -> Result<Self> {
        if ranges.iter().any(|range| range.is_null() && !range.is_empty()) {
            return Err(Error::invalid("a buffer that has elements is null"));
        }
        let in_place = element.check(ranges.map(|range| (0, range.addr() as u64, range.len())))?;
        let start = |range: *const [u8]| match range.is_null() {
            true => std::ptr::dangling_mut(),
            false => range.cast::<u8>().cast_mut(),
        };
        let (memory, bytes) = (Memory::Host(ranges.map(start)), ranges.map(<*const [u8]>::len));
        Ok(Self { memory, bytes, element, in_place })
    }

    /// As [`on_host`](Self::on_host).
    pub(crate) fn on_device<B, const N: usize>(
        element: ElementType,
        stream: &dyn RawStream<B>,
        buffers: [Result<(DevicePtr, usize), DeviceError>; N],
    ) -> Result<Self> {
        let mut buffers = buffers.into_iter();
        let input = buffers.next().transpose()?.unwrap_or_default();
        let output = buffers.next().transpose()?.unwrap_or(input);
        let ranges =
            [input, output].map(|(start, bytes)| (start.object as u64, start.offset, bytes));
        let in_place = element.check(ranges)?;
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
