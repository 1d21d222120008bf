use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::process::Command;

use bytemuck::cast_slice;
use ibcomm::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{Ended, assert_all, run};

type Tensor = (&'static str, Dtype, Vec<usize>, Vec<u8>);

/// Each float is proportional to `scale`, so that the mean of models is the model of the mean.
fn model(scale: f32, step: i64) -> Vec<Tensor> {
    let values = [1.0, -2.0, 0.5, 8.0, 0.0, 3.0].map(|value| value * scale);
    vec![
        ("a.f32", Dtype::F32, vec![2, 3], cast_slice(&values).to_vec()),
        ("b.f64", Dtype::F64, vec![6], cast_slice(&values.map(f64::from)).to_vec()),
        ("c.f16", Dtype::F16, vec![6], cast_slice(&values.map(f16::from_f32)).to_vec()),
        ("d.bf16", Dtype::BF16, vec![6], cast_slice(&values.map(bf16::from_f32)).to_vec()),
        ("empty", Dtype::F32, vec![0], Vec::new()),
        ("step", Dtype::I64, vec![], step.to_le_bytes().to_vec()),
    ]
}

fn file(tensors: &[Tensor], note: &str) -> Vec<u8> {
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        (*name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, Some([("note".to_owned(), note.to_owned())].into())).unwrap()
}

fn average(folder: &Path, ranks: usize, args: &str) -> Vec<Ended> {
    run("average_weights", ranks, |command| command.current_dir(folder).args(args.split(' ')))
}

#[test]
fn floats_are_averaged_and_the_rest_is_the_first_file() {
    let folder = tempfile::tempdir().unwrap();
    for (name, scale, step) in [("a", 1.0, 100), ("b", 2.0, 200), ("c", 9.0, 300)] {
        fs::write(folder.path().join(name), file(&model(scale, step), name)).unwrap();
    }
    // Nothing in this one is aligned: its header is a byte longer.
    let mut odd = fs::read(folder.path().join("b")).unwrap();
    let header_len: u64 = bytemuck::pod_read_unaligned(&odd[..8]);
    odd.insert(8 + header_len as usize, b' ');
    odd[..8].copy_from_slice(&(header_len + 1).to_le_bytes());
    fs::write(folder.path().join("b"), odd).unwrap();

    assert_all(&average(folder.path(), 3, "out a b c"), 0, "");
    assert_eq!(fs::read(folder.path().join("out")).unwrap(), file(&model(4.0, 100), "a"));
    let mode = |name| fs::metadata(folder.path().join(name)).unwrap().permissions();
    assert_eq!(mode("out"), mode("a"));
}

#[test]
fn a_pipe_is_written_to_and_not_replaced() {
    let (folder, input) = (tempfile::tempdir().unwrap(), file(&model(1.0, 0), ""));
    fs::write(folder.path().join("a"), &input).unwrap();
    let pipe = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let source = pipe.clone();
    let reader = std::thread::spawn(move || fs::read(source).unwrap());

    assert_all(&average(folder.path(), 2, "pipe a a"), 0, "");
    assert!(pipe.metadata().unwrap().file_type().is_fifo());
    assert_eq!(reader.join().unwrap(), input);
}

#[test]
fn a_problem_on_one_rank_fails_all_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, change: fn(&mut Vec<Tensor>)| {
        let mut tensors = model(1.0, 0);
        change(&mut tensors);
        fs::write(folder.path().join(name), file(&tensors, "")).unwrap();
    };
    write("a", |_| {});
    write("renamed", |tensors| tensors[0].0 = "z");
    write("transposed", |tensors| tensors[0].2.reverse());
    write("retyped", |tensors| tensors[2].1 = Dtype::BF16);
    write("smaller", |tensors| tensors.truncate(5));
    fs::write(folder.path().join("cut"), &file(&model(1.0, 0), "")[..100]).unwrap();
    fs::create_dir(folder.path().join("folder")).unwrap();

    for (args, words) in [
        ("out a renamed", "rank 1: renamed does not match a: it has \"z\""),
        ("out a transposed", "has \"a.f32\" as F32 [3, 2], and lacks \"a.f32\" as F32 [2, 3]"),
        ("out a retyped", "has \"c.f16\" as BF16 [6], and lacks \"c.f16\" as F16 [6]"),
        ("out a smaller", "it lacks \"step\""),
        ("out smaller a", "it also has \"step\""),
        ("out a missing", "rank 1: cannot read missing: No such file"),
        ("out cut a", "rank 0: cut is not a complete safetensors file"),
        ("out a", "(ranks: 2, inputs: 1)"),
        ("out a a a", "(ranks: 2, inputs: 3)"),
        ("nowhere/out a a", "rank 0: cannot write nowhere/out"),
        ("folder a a", "rank 0: cannot write folder"),
    ] {
        assert_all(&average(folder.path(), 2, args), 1, words);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 7, "{args}");
    }
}
