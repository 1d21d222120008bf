//! Runs one fold in guarded memory, and compares it with the reference.

use std::arch::asm;

use ibcomm_reduce::internal::{Kernel, Output, Source, reference};
use ibcomm_reduce::{DataType, InstructionSet, Op};

/// The forms that this CPU has.
pub fn forms() -> Vec<InstructionSet> {
    let (present, absent): (Vec<_>, Vec<_>) =
        InstructionSet::ALL.into_iter().partition(|set| set.is_available());
    absent.iter().for_each(|set| println!("skipped: this CPU lacks {set}"));
    present
}

/// Every supported pair.
pub fn pairs() -> impl Iterator<Item = (DataType, Op)> {
    let all = DataType::ALL.into_iter().flat_map(|data_type| Op::ALL.map(|op| (data_type, op)));
    all.filter(|(data_type, op)| op.supports(*data_type))
}

/// Bytes at a chosen distance from a cache line, with guard bytes on both sides.
pub struct Guarded {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Guarded {
    const GUARD: u8 = 0xA5;

    pub fn new(bytes: &[u8], offset: usize) -> Guarded {
        let mut memory = vec![Self::GUARD; bytes.len() + offset + 384];
        let start = memory.as_ptr().align_offset(64) + 128 + offset;
        memory[start..][..bytes.len()].copy_from_slice(bytes);
        Guarded { memory, start, len: bytes.len() }
    }

    pub fn start(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    #[track_caller]
    pub fn contents(&self) -> &[u8] {
        let (before, rest) = self.memory.split_at(self.start);
        let (contents, after) = rest.split_at(self.len);
        assert!(
            before.iter().chain(after).all(|byte| *byte == Self::GUARD),
            "a byte out of range was written"
        );
        contents
    }
}

/// Floating-point modes: the standard one, then flushing, each directed rounding, and trapping.
#[cfg(target_arch = "x86_64")]
pub const MODES: [u64; 8] = [0x1F80, 0x9FC0, 0x9F80, 0x1FC0, 0x3F80, 0x5F80, 0x7F80, 0x0000];
#[cfg(target_arch = "aarch64")]
pub const MODES: [u64; 7] = [0, 1 << 24, 1 << 25, 1 << 26, 1 << 22, 2 << 22, 3 << 22];

/// Sets the thread's mode and returns the one before. No float arithmetic may run in an odd mode.
pub fn swap_mode(mode: u64) -> u64 {
    let mut before = 0_u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: both addresses are of live integers, and the caller puts the standard mode back.
    unsafe {
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut before, in(reg) &raw const mode);
        // The low bits record exceptions, and are no part of the mode.
        before &= !0x3F;
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the caller puts the standard mode back.
    unsafe {
        asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) before, in(reg) mode);
    }
    before
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub partial: bool,
    pub offset: usize,
}

/// Everything about a fold but its data.
#[derive(Clone, Debug)]
pub struct Case {
    pub data_type: DataType,
    pub op: Op,
    pub operands: Vec<Operand>,
    pub finish: Option<usize>,
    pub output_offset: usize,
    /// The source that is also the output, if its width allows.
    pub in_place: Option<usize>,
    pub streaming: bool,
    pub mode: u64,
}

impl Case {
    /// An aligned, finished fold of plain sources.
    pub fn plain(data_type: DataType, op: Op, sources: usize) -> Case {
        Case {
            data_type,
            op,
            operands: vec![Operand { partial: false, offset: 0 }; sources],
            finish: Some(sources),
            output_offset: 0,
            in_place: None,
            streaming: false,
            mode: MODES[0],
        }
    }

    pub fn check_samples(&self, forms: &[InstructionSet], count: usize, seed: u64) {
        let sample = |(operand, source): (&Operand, u64)| {
            reference::samples(
                self.data_type,
                operand.partial,
                count,
                seed.wrapping_mul(1000).wrapping_add(source),
            )
        };
        self.check(forms, &self.operands.iter().zip(0..).map(sample).collect::<Vec<_>>());
    }

    /// Holds each form to the reference, and returns the result.
    pub fn check(&self, forms: &[InstructionSet], inputs: &[Vec<u8>]) -> Vec<u8> {
        let operands = || self.operands.iter().zip(inputs);
        let sources: Vec<_> = operands()
            .map(|(operand, bytes)| reference::Source { bytes, partial: operand.partial })
            .collect();
        let expected = reference::fold(self.data_type, self.op, &sources, self.finish);
        let width = if self.finish.is_some() {
            self.data_type.size()
        } else {
            self.data_type.partial_size()
        };
        let in_place = self.in_place.filter(|source| inputs[*source].len() == expected.len());

        for &set in forms {
            let mut memory: Vec<_> =
                operands().map(|(operand, bytes)| Guarded::new(bytes, operand.offset)).collect();
            let source = |(memory, operand): (&mut Guarded, &Operand)| Source {
                start: memory.start(),
                partial: operand.partial,
            };
            let sources: Vec<_> = memory.iter_mut().zip(&self.operands).map(source).collect();
            memory.push(Guarded::new(&vec![0x5A; expected.len()], self.output_offset));
            let written = in_place.unwrap_or(inputs.len());
            let output = Output {
                start: memory[written].start(),
                finish: self.finish,
                streaming: self.streaming,
            };

            // SAFETY: `forms` holds available sets.
            let kernel =
                unsafe { Kernel::with_instruction_set(set, self.data_type, self.op) }.unwrap();
            swap_mode(self.mode);
            // SAFETY: each range holds that many elements, and the output is its own or a source of its width.
            unsafe { kernel.fold(&sources, output, expected.len() / width) };
            assert_eq!(
                swap_mode(MODES[0]),
                self.mode,
                "{set} changed the thread's mode in {self:?}"
            );

            let elements = memory[written].contents().chunks(width).zip(expected.chunks(width));
            for (index, (actual, expected)) in elements.enumerate() {
                assert!(
                    actual == expected,
                    "{set}, element {index}: {actual:02x?}, not {expected:02x?}, in {self:?}"
                );
            }
            for (index, input) in inputs.iter().enumerate().filter(|(index, _)| *index != written) {
                assert!(
                    memory[index].contents() == input,
                    "{set} changed source {index} in {self:?}"
                );
            }
        }
        expected
    }
}
