//! A benchmark's results, as nccl-tests' table and as JSON.

use std::fmt;

use anyhow::Result;
use ibcomm::Algorithm;
use serde::Serialize;

use crate::collective::{Case, Collective};
use crate::failure::{self, WRONG_RESULT};
use crate::memory::Device;
use crate::output;

/// Of the JSON document. It changes when a key goes, or changes its meaning.
pub const VERSION: u32 = 1;

const COLUMNS: &str = "\
#                                                           out-of-place                        in-place
#       size        count  type  redop  root        time   algbw   busbw  #wrong        time   algbw   busbw  #wrong
#        (B)   (elements)                           (us)  (GB/s)  (GB/s)                (us)  (GB/s)  (GB/s)";

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    pub collective: Collective,
    pub ranks: usize,
    pub links: Vec<String>,
    pub kernels: String,
    pub device: Device,
    pub device_name: String,
    pub memory: &'static str,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    size: usize,
    count: usize,
    #[serde(rename = "type")]
    data_type: String,
    redop: String,
    root: isize,
    algorithm: Option<String>,
    out_of_place: Measurement,
    in_place: Measurement,
}

/// Bandwidths are in 10⁹ bytes a second.
#[derive(Serialize)]
pub struct Measurement {
    pub time_us: f64,
    pub algbw: f64,
    pub busbw: f64,
    /// The wrong elements of all ranks, if results were checked.
    pub wrong: Option<u64>,
}

impl Report {
    pub fn head(&self, algorithms: Option<String>) -> String {
        let Self { collective, ranks, kernels, device_name, memory, .. } = self;
        let (version, links) = (env!("CARGO_PKG_VERSION"), output::list(&self.links));
        let mut lines = vec![
            format!("# ibcomm {version}: {collective}"),
            format!("# ranks: {ranks}"),
            format!("# links: {links}"),
            format!("# kernels: {kernels}"),
            format!("# device: {device_name}"),
            format!("# memory: {memory}"),
        ];
        lines.extend(algorithms.map(|names| format!("# algorithms: {names}")));
        if cfg!(debug_assertions) {
            lines.push("# This is a debug build. Take times from a release build.".to_owned());
        }
        format!("{}\n#\n{COLUMNS}", lines.join("\n"))
    }

    pub fn foot(&self) -> String {
        let wrong = self.wrong();
        let verdict = if wrong == 0 { "OK" } else { "FAILED" };
        let total: f64 = self.measurements().map(|measurement| measurement.busbw).sum();
        let mean = total / self.measurements().count().max(1) as f64;
        format!("# Out of bounds values : {wrong} {verdict}\n# Avg bus bandwidth    : {mean:.4}\n#")
    }

    pub fn verdict(&self) -> Result<()> {
        match self.wrong() {
            0 => Ok(()),
            wrong => Err(failure::shared(WRONG_RESULT, format!("{wrong} elements were wrong"))),
        }
    }

    fn wrong(&self) -> u64 {
        self.measurements().filter_map(|measurement| measurement.wrong).sum()
    }

    fn measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.rows.iter().flat_map(|row| [&row.out_of_place, &row.in_place])
    }
}

impl Row {
    pub fn new(
        case: &Case,
        algorithm: Option<Algorithm>,
        out_of_place: Measurement,
        in_place: Measurement,
    ) -> Self {
        Self {
            size: case.bytes(),
            count: case.len,
            data_type: case.data_type.to_string(),
            redop: output::list(case.op),
            root: case.root.map_or(-1, usize::cast_signed),
            algorithm: algorithm.map(|algorithm| algorithm.to_string()),
            out_of_place,
            in_place,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, count, data_type, redop, root, out_of_place, in_place, .. } = self;
        write!(f, "{size:12} {count:12} {data_type:>5} {redop:>6} {root:5}")?;
        write!(f, " {out_of_place} {in_place}")
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time_us, algbw, busbw, wrong } = self;
        let wrong = wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string());
        write!(f, "{time_us:11.2} {algbw:7.2} {busbw:7.2} {wrong:>7}")
    }
}
