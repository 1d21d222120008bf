//! `cargo xtask bench-peers`: the installed MPI's allreduce, paired with ibcomm's in one process.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use ibcomm_probe::Environment;

use super::launchers::{self, Mpirun};
use crate::machine::{Feature, Machine};
use crate::selection::Selection;
use crate::{process, table};

#[derive(clap::Args)]
pub struct Args {
    /// How many times to start the two ranks. Each figure is the median over these
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..=1000))]
    runs: u16,
    /// Sizes such as 64k [default: eight, from 8 B to 256 MiB]
    sizes: Vec<String>,
}

/// The bytes, three times and two ratios of one line of the `versus_mpi` example.
type Row = [f64; 6];

pub fn run(args: &Args) -> Result<()> {
    let machine = Machine::probe(Environment::current());
    let mpirun = Mpirun::find(&machine)?;
    let built = Selection::new(vec![Feature::Mpi]).build(&machine, &["--release"])?;
    let program = built.iter().find(|it| it.target == "versus_mpi").context("it was not built")?;
    let mut command = mpirun.on_two_cores(Command::new(&program.path).args(&args.sizes));
    let scratch = tempfile::tempdir()?;
    launchers::confine_mpi(&mut command, scratch.path(), "lo");
    println!("$ {}", process::shell_line(&command));
    let runs = (0..args.runs).map(|_| Ok(rows_in(&process::read(&mut command)?)));
    let rows = medians(&runs.collect::<Result<Vec<_>>>()?);
    ensure!(!rows.is_empty(), "the benchmark printed no figure");

    let heading = ["bytes", "MPI µs", "slices µs", "buffers µs", "slices ×", "buffers ×"];
    let mut lines = vec![heading.map(String::from)];
    for row in &rows {
        lines
            .push(std::array::from_fn(|at| format!("{:.*}", if at == 0 { 0 } else { 2 }, row[at])));
    }
    let mean =
        |at: usize| (rows.iter().map(|row| row[at].ln()).sum::<f64>() / rows.len() as f64).exp();
    lines.push(std::array::from_fn(|at| match at {
        0 => "geometric mean".to_owned(),
        4.. => format!("{:.2}", mean(at)),
        _ => String::new(),
    }));
    table::print(&lines);
    Ok(())
}

fn rows_in(output: &str) -> Vec<Row> {
    let row = |line: &str| {
        let figures: Option<Vec<f64>> = line.split_whitespace().map(|it| it.parse().ok()).collect();
        figures?.try_into().ok()
    };
    output.lines().filter_map(row).collect()
}

fn medians(runs: &[Vec<Row>]) -> Vec<Row> {
    let median = |row: usize, column: usize| {
        let mut figures: Vec<_> = runs.iter().map(|run| run[row][column]).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    };
    let rows = runs.iter().map(Vec::len).min().unwrap_or(0);
    (0..rows).map(|row| std::array::from_fn(|column| median(row, column))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_figure_is_the_median_of_the_runs() {
        let runs = ["# bytes\n8 1 9 3 4 5", "8 3 7 3 4 6\nwarning 1 2 3 4 5", " 8  2 8 3 4 0.5"];
        assert_eq!(medians(&runs.map(rows_in)), [[8.0, 2.0, 8.0, 3.0, 4.0, 5.0]]);
    }
}
