//! `ibcomm trace merge`: one timeline from the ranks' files, and who was late.
//!
//! Each file is read twice, as a stream: to align the clocks, and then to copy it. What is kept in
//! between is a few words for each collective of the job.

mod calls;
mod clock;
mod files;
mod merge;
mod read;
mod report;

use std::path::PathBuf;

use anyhow::Result;

use crate::output;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Put the ranks' traces on one clock, in one file for Perfetto, and show who was late
    Merge {
        /// The value of IBCOMM_TRACE_FILE, or the files that it gave
        #[arg(required = true, value_name = "FILES_OR_PREFIX")]
        inputs: Vec<PathBuf>,
        /// The file to write [default: PREFIX.merged.json]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// The job to take, if the files are of several
        #[arg(long, value_name = "ID")]
        job: Option<String>,
    },
}

pub fn run(Args::Merge { inputs, output, job }: &Args) -> Result<u8> {
    let traces = files::of_one_job(inputs, job.as_deref())?;
    let path = files::output_path(output.as_deref(), &traces)?;
    let mut merged = merge::Merged::align(traces)?;
    merged.write(&path)?;
    report::gaps(&merged).into_iter().for_each(output::complain);
    output::print(report::report(&merged, &path))?;
    Ok(0)
}
