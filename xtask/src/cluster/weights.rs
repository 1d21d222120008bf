//! Inputs for the example `average_weights`, and a check of its output.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const TENSOR: &str = "layer.weight";
const SHAPE: [usize; 2] = [37, 101];

/// Writes a file for each rank, and returns the example's arguments.
pub fn prepare(folder: &Path, ranks: usize) -> Result<Vec<String>> {
    let mut arguments = vec![output(ranks)];
    // An earlier fabric's result must not pass for this one's.
    let _ = fs::remove_file(folder.join(output(ranks)));
    for rank in 0..ranks {
        let (name, values) = (format!("rank{rank}.safetensors"), counting_from(2 * rank));
        let tensor = TensorView::new(Dtype::F32, SHAPE.into(), &values)?;
        fs::write(folder.join(&name), safetensors::serialize([(TENSOR, tensor)], None)?)?;
        arguments.push(name);
    }
    Ok(arguments)
}

pub fn verify(folder: &Path, ranks: usize) -> Result<()> {
    let file = fs::read(folder.join(output(ranks))).context("it wrote no average")?;
    let tensors = SafeTensors::deserialize(&file)?;
    let average = tensors.tensor(TENSOR)?;
    let is_right = average.shape() == SHAPE && average.data() == counting_from(ranks - 1);
    ensure!(is_right, "the average is wrong");
    Ok(())
}

fn output(ranks: usize) -> String {
    format!("average-of-{ranks}.safetensors")
}

/// Small whole numbers, whose sums and averages are exact.
fn counting_from(first: usize) -> Vec<u8> {
    let numbers = (0..SHAPE[0] * SHAPE[1]).map(|index| (first + index % 251) as f32);
    numbers.flat_map(f32::to_le_bytes).collect()
}
