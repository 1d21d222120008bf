//! Averages the weights of several models. Rank r loads the r-th safetensors file.
//!
//! Rank 0 writes the mean of each f16, bf16, f32 and f64 tensor. Other tensors, and the metadata,
//! are those of the first file.
//!
//! ```sh
//! cargo build --release -p ibcomm-examples --example average_weights
//! ibcomm run -n 2 target/release/examples/average_weights mean.safetensors a.safetensors b.safetensors
//! ```

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ibcomm::{Communicator, Element, Op, bf16, f16};
use safetensors::{Dtype, SafeTensors};

/// A file's bytes, and its tensors in the order of their names.
struct Model {
    bytes: Vec<u8>,
    tensors: Vec<(Dtype, Range<usize>)>,
    /// A line for each tensor, with its name, type and shape.
    outline: String,
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // In one write, so that the ranks' lines don't mix.
    _ = std::io::stderr().write_all(format!("average_weights: {error:#}\n").as_bytes());
    error.downcast_ref().map_or(1, ibcomm::Error::code).into()
}

fn run() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let loaded = load(&paths, comm.rank(), comm.size());
    let mut model = agree(&mut comm, loaded)?;

    let first_outline = broadcast_text(&mut comm, &model.outline, 0)?;
    let compared = compare(&first_outline, &model.outline).with_context(|| {
        format!("{} does not match {}", paths[1 + comm.rank()].display(), paths[1].display())
    });
    agree(&mut comm, compared)?;

    for (dtype, range) in model.tensors {
        let bytes = &mut model.bytes[range];
        match dtype {
            Dtype::F16 => average::<f16>(&mut comm, bytes)?,
            Dtype::BF16 => average::<bf16>(&mut comm, bytes)?,
            Dtype::F32 => average::<f32>(&mut comm, bytes)?,
            Dtype::F64 => average::<f64>(&mut comm, bytes)?,
            _ => {}
        }
    }

    let saved = if comm.rank() == 0 { save(&paths[0], &model.bytes) } else { Ok(()) };
    agree(&mut comm, saved.with_context(|| format!("cannot write {}", paths[0].display())))?;
    Ok(comm.close()?)
}

fn average<T: Element>(comm: &mut Communicator, bytes: &mut [u8]) -> ibcomm::Result<()> {
    // The format does not promise that tensors are aligned.
    let mut values: Vec<T> = bytemuck::pod_collect_to_vec(bytes);
    comm.allreduce_in_place(&mut values, Op::Avg)?;
    bytes.copy_from_slice(bytemuck::cast_slice(&values));
    Ok(())
}

fn load(paths: &[PathBuf], rank: usize, ranks: usize) -> Result<Model> {
    let inputs = paths.get(1..).unwrap_or_default();
    ensure!(
        inputs.len() == ranks,
        "expected OUT IN..., with one input for each rank (ranks: {ranks}, inputs: {})",
        inputs.len()
    );
    let path = inputs[rank].display();
    let bytes = fs::read(&inputs[rank]).with_context(|| format!("cannot read {path}"))?;
    let (header_len, header) = SafeTensors::read_metadata(&bytes)
        .with_context(|| format!("{path} is not a complete safetensors file"))?;

    let data = size_of::<u64>() + header_len;
    let mut by_name: Vec<_> = header.tensors().into_iter().collect();
    by_name.sort_by(|a, b| a.0.cmp(&b.0));
    let mut model = Model { bytes, tensors: Vec::new(), outline: String::new() };
    for (name, tensor) in by_name {
        let (start, end) = tensor.data_offsets;
        model.tensors.push((tensor.dtype, data + start..data + end));
        model.outline += &format!("{name:?} as {} {:?}\n", tensor.dtype, tensor.shape);
    }
    Ok(model)
}

fn compare(first: &str, mine: &str) -> Result<()> {
    let [first, mine] = [first, mine].map(|outline| outline.lines().collect::<BTreeSet<_>>());
    match (mine.difference(&first).next(), first.difference(&mine).next()) {
        (None, None) => Ok(()),
        (Some(extra), None) => bail!("it also has {extra}"),
        (None, Some(missing)) => bail!("it lacks {missing}"),
        (Some(extra), Some(missing)) => bail!("it has {extra}, and lacks {missing}"),
    }
}

/// Writes all of the file or none of it.
fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    // A pipe or a device, such as /dev/null, must not be replaced by a file.
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Ok(fs::write(path, bytes)?);
    }
    let folder = path.parent().context("it names no file")?;
    let like_any_new_file = Permissions::from_mode(0o666);
    let mut file = tempfile::Builder::new().permissions(like_any_new_file).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map_err(|failed| failed.error)?;
    Ok(())
}

/// Passes on `outcome` if every rank succeeded. Otherwise all fail, with the lowest rank's reason.
fn agree<T>(comm: &mut Communicator, outcome: Result<T>) -> Result<T> {
    let mut failed = [if outcome.is_ok() { comm.size() } else { comm.rank() }];
    comm.allreduce_in_place(&mut failed, Op::Min)?;
    if failed == [comm.size()] {
        return outcome;
    }
    let reason = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
    bail!("rank {}: {}", failed[0], broadcast_text(comm, &reason, failed[0])?)
}

fn broadcast_text(comm: &mut Communicator, text: &str, root: usize) -> Result<String> {
    let (mut len, mut bytes) = ([text.len()], text.as_bytes().to_vec());
    comm.broadcast(&mut len, root)?;
    bytes.resize(len[0], 0);
    comm.broadcast(&mut bytes, root)?;
    Ok(String::from_utf8(bytes)?)
}
