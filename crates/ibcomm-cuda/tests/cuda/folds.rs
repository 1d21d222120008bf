//! The kernels, bit for bit against the scalar reference.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ibcomm_cuda::DeviceError;
use ibcomm_reduce::internal::reference;
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::{DevicePtr, Fold, FoldSource, MAX_SOURCES, Queue};

use crate::rig::{Rig, add_bytes, assert_invalid};

/// Less than a pack, part of a block, and several blocks of even the narrowest type.
const COUNTS: [usize; 8] = [1, 3, 16, 37, 255, 1031, 4099, 33_001];

#[derive(Clone, Copy, Debug, Hash)]
enum Layout {
    Aligned,
    /// All operands are the same number of elements past a boundary: a head, packs and a tail.
    InStep,
    /// Each has its own offset, so that packs can't be used.
    OutOfStep,
    /// In step, with one of the sources as the output.
    InPlace,
}

#[derive(Clone, Copy, Debug, Hash)]
struct Case {
    data_type: DataType,
    op: Op,
    sources: usize,
    layout: Layout,
    /// Whether some operands may be partial results.
    partials: bool,
}

impl Case {
    /// A number below `bound` that depends only on the case and on what it is for.
    fn pick(&self, what: impl std::hash::Hash, bound: usize) -> usize {
        BuildHasherDefault::<DefaultHasher>::default().hash_one((self, what)) as usize % bound
    }

    /// Lays all operands out in one arena, of which only the output may change.
    fn check(&self, rig: &Rig, queue: &mut dyn Queue, memory: DevicePtr) {
        let Self { data_type, op, .. } = *self;
        let count = COUNTS[self.pick("count", COUNTS.len())];
        let mut arena = Vec::new();
        let mut place = |operand: usize| {
            let partial = self.partials && self.pick(("partial", operand), 2) == 1;
            let skew = match self.layout {
                Layout::Aligned => 0,
                Layout::InStep | Layout::InPlace => 1 + self.pick("skew", 15),
                Layout::OutOfStep => self.pick("skew", 16) + operand,
            };
            let width = if partial { data_type.partial_size() } else { data_type.size() };
            arena.resize((arena.len() + 1).next_multiple_of(256) + skew * width, 0xEE);
            let seed = self.pick(("seed", operand), usize::MAX) as u64;
            arena.extend(reference::samples(data_type, partial, count, seed));
            (arena.len() - count * width..arena.len(), partial)
        };
        let sources: Vec<_> = (0..self.sources).map(&mut place).collect();
        let (output, is_partial) = match self.layout {
            Layout::InPlace => sources[self.pick("output", self.sources)].clone(),
            _ => place(self.sources),
        };
        arena.extend([0xEE; 256]);
        let finish = (!is_partial).then(|| self.sources + self.pick("ranks", 5));

        let on_host = sources.iter().map(|(range, partial)| reference::Source {
            bytes: &arena[range.clone()],
            partial: *partial,
        });
        let result = reference::fold(data_type, op, &on_host.collect::<Vec<_>>(), finish);
        let on_device = sources.iter().map(|(range, partial)| FoldSource {
            start: memory.advanced(range.start),
            partial: *partial,
        });
        let (sources, start) = (&on_device.collect::<Vec<_>>(), memory.advanced(output.start));
        rig.write(memory, &arena);
        // SAFETY: the operands lie in the arena, which has just been written.
        unsafe { queue.fold(&Fold { data_type, op, sources, output: start, finish, count }) }
            .unwrap();
        queue.drain().unwrap();

        arena[output.clone()].copy_from_slice(&result);
        let got = rig.read(memory, arena.len());
        if got != arena {
            let at = got.iter().zip(&arena).position(|(got, wanted)| got != wanted).unwrap() & !7;
            let (got, wanted) = (&got[at..at + 8], &arena[at..at + 8]);
            panic!("{self:?}, {count} into {output:?}: at {at}, {got:02x?} is not {wanted:02x?}");
        }
    }
}

fn check_types(wanted: impl Fn(DataType) -> bool, partials: bool) {
    let Some(rig) = Rig::new() else { return };
    let (memory, mut queue) = (rig.device.allocate(4 << 20).unwrap(), rig.device.queue().unwrap());
    for data_type in DataType::ALL.into_iter().filter(|data_type| wanted(*data_type)) {
        for op in Op::ALL.into_iter().filter(|op| op.supports(data_type)) {
            rig.device.prepare(data_type, op).unwrap();
            for layout in [Layout::Aligned, Layout::InStep, Layout::OutOfStep, Layout::InPlace] {
                for sources in 1..=MAX_SOURCES {
                    let case = Case { data_type, op, sources, layout, partials };
                    case.check(&rig, &mut *queue, memory.start());
                }
            }
        }
    }
}

#[test]
fn integers_match_the_reference() {
    check_types(|data_type| !data_type.is_float(), true);
}

#[test]
fn floats_match_the_reference() {
    check_types(DataType::is_float, false);
}

#[test]
fn floats_mixed_with_partial_results_match_the_reference() {
    check_types(DataType::is_float, true);
}

/// Adds one array of bytes to another, first in packs and then singly. Both repeat with an odd
/// period, so that an index that wrapped would meet other values.
fn check_long_fold(rig: &Rig, period: usize, repeats: usize) {
    let [total, term] = [1, 2].map(|seed| reference::samples(DataType::U8, false, period, seed));
    let count = period * repeats;
    let memory = [(); 2].map(|()| rig.device.allocate(count + 1).unwrap());
    let mut queue = rig.device.queue().unwrap();
    rig.device.prepare(DataType::U8, Op::Sum).unwrap();
    let wanted = reference::reduce(DataType::U8, Op::Sum, &[&total, &term]);
    for skew in [0, 1] {
        let operands = [memory[0].start(), memory[1].start().advanced(skew)];
        for (start, bytes) in operands.into_iter().zip([&total, &term]) {
            rig.write(start, bytes);
            for at in (period..count).step_by(period) {
                // SAFETY: the ranges are apart, and within the allocation.
                unsafe { queue.copy(start, start.advanced(at), period) }.unwrap();
            }
        }
        // SAFETY: both operands hold `count` bytes.
        unsafe { add_bytes(&mut *queue, operands, operands[0], count) }.unwrap();
        queue.drain().unwrap();
        for at in (0..count).step_by(period) {
            assert!(rig.read(operands[0].advanced(at), period) == wanted, "skew {skew}, from {at}");
        }
    }
}

#[test]
fn a_fold_spans_many_blocks() {
    let Some(rig) = Rig::new() else { return };
    check_long_fold(&rig, 65_537, 9);
}

#[test]
fn a_fold_passes_two_to_the_32_elements() {
    let Some(rig) = Rig::on_real_gpu() else { return };
    check_long_fold(&rig, (1 << 24) + 1, 257);
}

#[test]
fn a_fold_that_would_fault_is_refused() {
    let Some(rig) = Rig::new() else { return };
    let (memory, mut queue) = (rig.device.allocate(64).unwrap(), rig.device.queue().unwrap());
    let (data_type, op, output) = (DataType::F32, Op::Sum, memory.start());
    rig.device.prepare(data_type, op).unwrap();
    let mut fold = |skew, sources| {
        let sources = &vec![FoldSource { start: output.advanced(skew), partial: false }; sources];
        // SAFETY: the operands are allocated, and nothing is launched.
        unsafe { queue.fold(&Fold { data_type, op, sources, output, finish: None, count: 1 }) }
    };
    assert_invalid(fold(0, 0), "1 to 8 sources, not 0");
    assert_invalid(fold(0, 9), "1 to 8 sources, not 9");
    assert_invalid(fold(6, 1), "is not aligned for f32");
    let refusal = DeviceError::Unsupported("xor is not defined on f32".into());
    assert_eq!(rig.device.prepare(data_type, Op::Xor), Err(refusal));
}
