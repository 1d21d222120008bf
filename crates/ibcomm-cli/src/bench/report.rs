//! A benchmark's results, as nccl-tests' table and as JSON.

use std::fmt;

use anyhow::Result;
use ibcomm::Algorithm;
use serde::Serialize;

use super::counters::Counters;
use crate::case::Case;
use crate::collective::Collective;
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counters: Option<Counters>,
    /// It is the same out of place and in place, so the row shows it.
    #[serde(skip)]
    pub algorithm: Option<Algorithm>,
}

impl Report {
    pub fn head(&self) -> String {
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
        let algorithms = self.algorithms();
        format!(
            "{algorithms}# Out of bounds values : {wrong} {verdict}\n\
             # Avg bus bandwidth    : {mean:.4}\n#"
        )
    }

    /// A line with the rows' algorithms, in the order in which they came, if they have any.
    fn algorithms(&self) -> String {
        let mut met = Vec::new();
        for algorithm in self.rows.iter().filter_map(|row| row.algorithm.as_ref()) {
            if !met.contains(&algorithm) {
                met.push(algorithm);
            }
        }
        if met.is_empty() {
            String::new()
        } else {
            format!("# algorithms: {}\n", output::list(met))
        }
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
    pub fn new(case: &Case, out_of_place: Measurement, in_place: Measurement) -> Self {
        Self {
            size: case.bytes(),
            count: case.len,
            data_type: case.data_type.to_string(),
            redop: output::list(case.op),
            root: case.root.map_or(-1, usize::cast_signed),
            algorithm: out_of_place.algorithm.map(|algorithm| algorithm.to_string()),
            out_of_place,
            in_place,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, count, data_type, redop, root, out_of_place, in_place, .. } = self;
        write!(f, "{size:12} {count:12} {data_type:>5} {redop:>6} {root:5}")?;
        write!(f, " {out_of_place} {in_place}")?;
        for (placement, measurement) in [("out-of-place", out_of_place), ("in-place", in_place)] {
            if let Some(counters) = &measurement.counters {
                write!(f, "\n# {placement:>12}: {counters}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time_us, algbw, busbw, wrong, .. } = self;
        let wrong = wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string());
        write!(f, "{time_us:11.2} {algbw:7.2} {busbw:7.2} {wrong:>7}")
    }
}
