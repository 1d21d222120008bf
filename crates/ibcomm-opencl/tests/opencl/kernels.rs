//! The kernels against the scalar reference, bit for bit.

use std::thread;

use ibcomm_opencl::{DeviceError, Session};
use ibcomm_reduce::internal::reference::{self, Source};
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::{Fold, FoldSource, MAX_SOURCES};

use crate::rig::{device_of, session, start_of};

/// Fills the bytes between operands, which no kernel may write.
const GUARD: u8 = 0xA5;

#[derive(Clone, Copy, Debug)]
struct Case {
    data_type: DataType,
    op: Op,
    finish: Option<usize>,
    /// The source that the output replaces, if any.
    in_place: Option<usize>,
}

impl Case {
    fn new(data_type: DataType, op: Op, finish: Option<usize>) -> Self {
        Self { data_type, op, finish, in_place: None }
    }

    fn width(self, partial: bool) -> usize {
        if partial { self.data_type.partial_size() } else { self.data_type.size() }
    }

    /// Folds samples. `partials` says of each source whether it holds partial results.
    fn check_samples(self, session: &Session, partials: &[bool], count: usize) {
        let samples: Vec<_> = (partials.iter().zip(count as u64..))
            .map(|(&partial, seed)| {
                (reference::samples(self.data_type, partial, count, seed), partial)
            })
            .collect();
        let sources: Vec<_> =
            samples.iter().map(|(bytes, partial)| Source { bytes, partial: *partial }).collect();
        self.check(session, &sources);
    }

    /// Puts all operands in one buffer, each at an odd multiple of its width, and checks every
    /// byte of the buffer afterwards.
    fn check(self, session: &Session, sources: &[Source<'_>]) {
        let Self { data_type, op, finish, in_place } = self;
        let result = reference::fold(data_type, op, sources, finish);
        let output_width = self.width(finish.is_none());
        let mut image = Vec::new();
        let mut place = |bytes: &[u8], width: usize| {
            let offset = image.len().next_multiple_of(2 * width) + width;
            image.resize(offset, GUARD);
            image.extend_from_slice(bytes);
            image.extend_from_slice(&[GUARD; 64]);
            offset
        };
        let offsets: Vec<_> =
            sources.iter().map(|it| place(it.bytes, self.width(it.partial))).collect();
        let output = match in_place {
            Some(source) => offsets[source],
            None => place(&vec![GUARD; result.len()], output_width),
        };

        let mut memory = session.alloc(image.len()).unwrap();
        session.upload(&mut memory, &image).unwrap();
        let base = start_of(&memory);
        let sources: Vec<_> = (sources.iter().zip(offsets))
            .map(|(source, at)| FoldSource { start: base.advanced(at), partial: source.partial })
            .collect();
        let count = result.len() / output_width;
        let fold =
            Fold { data_type, op, sources: &sources, output: base.advanced(output), finish, count };
        let device = device_of(session.stream());
        device.prepare(data_type, op).unwrap();
        let mut queue = device.queue().unwrap();
        // SAFETY: the operands are in `memory`, and the queue is drained at once.
        unsafe { queue.fold(&fold) }.unwrap();
        queue.drain().unwrap();

        let mut found = vec![0; image.len()];
        session.download(&memory, &mut found).unwrap();
        image[output..][..result.len()].copy_from_slice(&result);
        if found != image {
            let wrong = found.iter().zip(&image).position(|(found, wanted)| found != wanted);
            panic!("byte {wrong:?} is wrong after {fold:?}");
        }
    }
}

fn reductions() -> impl Iterator<Item = (DataType, Op)> {
    let pairs = DataType::ALL.into_iter().flat_map(|data_type| Op::ALL.map(|op| (data_type, op)));
    pairs.filter(|(data_type, op)| op.supports(*data_type))
}

#[test]
fn every_type_and_op_matches_for_any_number_of_sources() {
    let Some(session) = session() else { return };
    for (data_type, op) in reductions() {
        for sources in 1..=MAX_SOURCES {
            let case = Case::new(data_type, op, Some(sources));
            case.check_samples(session, &vec![false; sources], 1000 + sources);
        }
    }
}

#[test]
fn partial_results_go_in_and_come_out() {
    let Some(session) = session() else { return };
    let last_of_eight: [_; MAX_SOURCES] = std::array::from_fn(|source| source == MAX_SOURCES - 1);
    for (data_type, op) in reductions() {
        for partials in [&[true][..], &[false, false], &[true, false, true], &last_of_eight] {
            for finish in [None, Some(11)] {
                Case::new(data_type, op, finish).check_samples(session, partials, 501);
            }
        }
    }
}

#[test]
fn the_output_may_be_any_source() {
    let Some(session) = session() else { return };
    for data_type in DataType::ALL {
        for (source, finish) in [(0, Some(3)), (1, None), (2, Some(3))] {
            let case = Case { in_place: Some(source), ..Case::new(data_type, Op::Sum, finish) };
            case.check_samples(session, &[false, true, false], 9001);
        }
    }
}

#[test]
fn lengths_around_vectors_and_work_groups_are_exact() {
    let Some(session) = session() else { return };
    for data_type in [DataType::I8, DataType::Bf16, DataType::F64] {
        for count in (1..=17).chain([4095, 4096, 4097, 300_007]) {
            Case::new(data_type, Op::Sum, Some(2)).check_samples(session, &[false; 2], count);
        }
    }
}

#[test]
fn every_16_bit_float_is_widened_exactly() {
    let Some(session) = session() else { return };
    let all: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for data_type in [DataType::F16, DataType::Bf16] {
        Case::new(data_type, Op::Sum, None)
            .check(session, &[Source { bytes: &all, partial: false }]);
    }
}

#[test]
fn every_tie_and_its_neighbours_are_rounded_exactly() {
    let Some(session) = session() else { return };
    // A tie of either type, denormal or not, is an `f32` whose last 12 bits are zero.
    let near_ties: Vec<_> = ((0..=u32::MAX).step_by(1 << 12))
        .flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1])
        .collect();
    let source = Source { bytes: bytemuck::cast_slice(&near_ties), partial: true };
    for data_type in [DataType::F16, DataType::Bf16] {
        Case::new(data_type, Op::Sum, Some(1)).check(session, &[source]);
    }
}

#[test]
fn threads_share_a_kernel() {
    let Some(session) = session() else { return };
    thread::scope(|scope| {
        for op in [Op::Sum, Op::Prod, Op::Min, Op::Xor] {
            let case = Case::new(DataType::I32, op, Some(2));
            scope.spawn(move || {
                (1..50).for_each(|len| case.check_samples(session, &[false; 2], len))
            });
        }
    });
}

#[test]
fn an_op_that_the_type_lacks_is_refused() {
    let Some(session) = session() else { return };
    for (data_type, op) in [(DataType::I32, Op::Avg), (DataType::F32, Op::Xor)] {
        let refusal = device_of(session.stream()).prepare(data_type, op);
        assert!(matches!(refusal, Err(DeviceError::Unsupported(_))), "{refusal:?}");
    }
}
