//! Times the kernels in each form that the CPU has: `cargo bench -p ibcomm-reduce`.
//!
//! Rates are output bytes per second on one thread, the best of several batches.

use std::hint::black_box;
use std::time::Instant;

use ibcomm_reduce::internal::{Kernel, Output, Source, copy_streaming, streaming_threshold};
use ibcomm_reduce::{DataType, InstructionSet, Op};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const LARGEST: usize = 128 * MIB;
/// Output bytes, and whether they are streamed.
const COLUMNS: [(usize, bool); 6] = [
    (8 * KIB, false),
    (128 * KIB, false),
    (4 * MIB, false),
    (4 * MIB, true),
    (LARGEST, false),
    (LARGEST, true),
];

/// The seconds that one call takes.
fn time(calls: usize, mut call: impl FnMut()) -> f64 {
    let batch = |_| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed().as_secs_f64() / calls as f64
    };
    (0..4).map(batch).fold(f64::INFINITY, f64::min)
}

/// Prints the time of `call` on 16 bytes, then its rate in each column.
fn row(label: &str, mut call: impl FnMut(usize, bool)) {
    print!("{label:<24}{:>10.1}", time(20_000, || call(black_box(16), false)) * 1e9);
    for (bytes, streaming) in COLUMNS {
        let seconds = time((8 * MIB / bytes).max(1), || call(black_box(bytes), streaming));
        print!("{:>16.1}", bytes as f64 / seconds / 1e9);
    }
    println!();
}

fn main() {
    // As any float type, these bytes are an ordinary number.
    let inputs: Vec<_> = (0..4).map(|_| vec![0x3C_u8; LARGEST]).collect();
    let sources: Vec<_> =
        inputs.iter().map(|input| Source { start: input.as_ptr(), partial: false }).collect();
    let mut output = vec![1_u8; LARGEST];
    let start = output.as_mut_ptr();

    println!("# streaming from {} KiB; 16 B in ns, the rest in GB/s", streaming_threshold() / KIB);
    print!("{:<24}{:>10}", "form type op sources", "16 B");
    for (bytes, streaming) in COLUMNS {
        print!("{:>16}", format!("{}K{}", bytes / KIB, if streaming { " stream" } else { "" }));
    }
    println!();

    // SAFETY: each buffer is its own allocation of `LARGEST` bytes.
    row("copy", |bytes, streaming| unsafe {
        let from = sources[0].start;
        if streaming {
            copy_streaming(from, start, bytes)
        } else {
            start.copy_from_nonoverlapping(from, bytes)
        }
    });
    let sums = DataType::ALL.into_iter().skip(4).map(|data_type| (data_type, Op::Sum, 2));
    let others = [
        (DataType::F32, Op::Sum, 4),
        (DataType::Bf16, Op::Sum, 4),
        (DataType::F32, Op::Avg, 2),
        (DataType::Bf16, Op::Avg, 2),
        (DataType::F32, Op::Max, 2),
        (DataType::I8, Op::Prod, 2),
        (DataType::I64, Op::Min, 2),
    ];
    for set in InstructionSet::ALL.into_iter().filter(|set| set.is_available()) {
        for (data_type, op, ranks) in sums.clone().chain(others) {
            // SAFETY: the set is available.
            let kernel = unsafe { Kernel::with_instruction_set(set, data_type, op) }
                .expect("a supported pair");
            let shift = data_type.size().trailing_zeros();
            row(&format!("{set} {data_type} {op} {ranks}"), |bytes, streaming| {
                let output = Output { start, finish: Some(ranks), streaming };
                // SAFETY: each buffer is its own allocation of `LARGEST` bytes.
                unsafe { kernel.fold(&sources[..ranks], output, bytes >> shift) }
            });
        }
    }
}
