//! The figures, judged against their targets, for the terminal and as Markdown.

use std::collections::BTreeMap;

use super::cases::{START_UP_RANKS, START_UP_TARGET, Target};

/// One way against one rival, at each size.
pub struct Row {
    pub title: String,
    pub rival: String,
    pub target: Target,
    pub rival_seconds: Vec<f64>,
    pub seconds: Vec<f64>,
    /// How many times as fast as the rival.
    pub gains: Vec<f64>,
}

pub struct Report {
    pub sizes: Vec<u64>,
    pub rows: Vec<Row>,
    pub start_up_seconds: Option<f64>,
}

/// The seconds and the gain of each run, by size and way.
#[derive(Default)]
pub struct Samples(BTreeMap<(u64, usize), Vec<[f64; 2]>>);

impl Samples {
    /// Takes a line that `ibcomm-versus` printed, if it has a figure.
    pub fn add(&mut self, line: &str) -> Option<()> {
        let ["figure", bytes, way, seconds, gain] = *line.split(' ').collect::<Vec<_>>() else {
            return None;
        };
        let sample = [seconds.parse().ok()?, gain.parse().ok()?];
        self.0.entry((bytes.parse().ok()?, way.parse().ok()?)).or_default().push(sample);
        Some(())
    }

    /// The median seconds and the median gain of `way`, at each of `sizes`.
    pub fn medians(&self, sizes: &[u64], way: usize) -> Option<(Vec<f64>, Vec<f64>)> {
        let at = |&bytes: &u64| {
            let of =
                |index| median(self.0.get(&(bytes, way))?.iter().map(|run: &[f64; 2]| run[index]));
            of(0).zip(of(1))
        };
        sizes.iter().map(at).collect()
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let middle = values.len() / 2;
    Some(values.get(middle)?.midpoint(values[values.len() - 1 - middle]))
}

impl Row {
    pub fn mean(&self) -> f64 {
        (self.gains.iter().map(|gain| gain.ln()).sum::<f64>() / self.gains.len() as f64).exp()
    }

    fn is_met(&self) -> bool {
        self.target.mean.is_none_or(|least| self.mean() >= least)
            && self.target.each.is_none_or(|least| self.gains.iter().all(|&gain| gain >= least))
    }

    fn gain_cells(&self) -> Vec<String> {
        let Target { mean, each } = self.target;
        let mean = mean.map(|least| format!("mean {least}"));
        let target: Vec<_> =
            mean.into_iter().chain(each.map(|least| format!("each {least}"))).collect();
        let mut cells = vec![self.title.clone(), self.rival.clone()];
        cells.extend(self.gains.iter().chain([&self.mean()]).map(|gain| format!("{gain:.2}")));
        cells.extend([target.join(", "), verdict(self.is_met()).to_owned()]);
        cells
    }

    fn time_cells(&self) -> Vec<String> {
        let pair = |(own, rival): (&f64, &f64)| format!("{} / {}", micros(*own), micros(*rival));
        let times = self.seconds.iter().zip(&self.rival_seconds).map(pair);
        [self.title.clone(), self.rival.clone()].into_iter().chain(times).collect()
    }
}

impl Report {
    /// ibcomm's microseconds, and the rival's.
    pub fn times(&self) -> String {
        self.table("µs: ibcomm / rival", &[], Row::time_cells)
    }

    /// How many times as fast as each rival, and whether each target is met.
    pub fn gains(&self) -> String {
        let mut text = self.table("times as fast", &["mean", "target", "result"], Row::gain_cells);
        let mut verdicts: Vec<_> = self.rows.iter().map(Row::is_met).collect();
        if let Some(seconds) = self.start_up_seconds {
            let (ms, limit, is_met) =
                (1e3 * seconds, 1e3 * START_UP_TARGET, seconds < START_UP_TARGET);
            text += &format!("{START_UP_RANKS} ranks start in {ms:.0} ms, against a target of ");
            text += &format!("{limit} ms: {}. ", verdict(is_met));
            verdicts.push(is_met);
        }
        let met = verdicts.iter().filter(|&&is_met| is_met).count();
        text + &format!("Targets met: {met} of {}.\n", verdicts.len())
    }

    /// A Markdown table whose columns line up in a terminal too.
    fn table(&self, corner: &str, last: &[&str], cells: impl Fn(&Row) -> Vec<String>) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut heading = vec![corner.to_owned(), "against".to_owned()];
        heading.extend(self.sizes.iter().map(|&bytes| size_name(bytes)));
        heading.extend(last.iter().map(|&name| name.to_owned()));
        let mut lines = vec![heading.clone(), vec![String::new(); heading.len()]];
        lines.extend(self.rows.iter().map(cells));
        for column in 0..heading.len() {
            let width = lines.iter().fold(3, |width, line| line[column].chars().count().max(width));
            let is_figure = (2..self.sizes.len() + 3).contains(&column);
            lines[1][column] = format!("{:->width$}", if is_figure { ":" } else { "" });
            for cell in lines.iter_mut().map(|line| &mut line[column]) {
                *cell =
                    if is_figure { format!("{cell:>width$}") } else { format!("{cell:width$}") };
            }
        }
        lines.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect::<String>() + "\n"
    }
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

/// With at least three digits.
fn micros(seconds: f64) -> String {
    let micros = 1e6 * seconds;
    format!("{micros:.*}", usize::from(micros < 10.0) + usize::from(micros < 100.0))
}

pub fn size_name(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(3);
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_figure_is_the_median_of_the_runs() {
        let mut samples = Samples::default();
        let lines = ["figure 8 1 1e0 9", "figure 8 1 3 7", "figure 8 1 2 0.5", "figure 8 0 50 1"];
        assert!(lines.iter().all(|line| samples.add(line).is_some()));
        assert_eq!(samples.add("warning 8 1 4 4"), None);
        assert_eq!(samples.medians(&[8], 1), Some((vec![2.0], vec![7.0])));
        assert_eq!(samples.medians(&[8, 16], 1), None);
        assert_eq!(median([4.0, 1.0, 2.0, 9.0]), Some(3.0));
    }

    #[test]
    fn a_low_mean_or_one_slow_size_misses_the_target() {
        let row = |gains: [f64; 2]| Row {
            title: "sum".into(),
            rival: "MPI".into(),
            target: Target { mean: Some(1.5), each: Some(0.9) },
            rival_seconds: vec![],
            seconds: vec![],
            gains: gains.into(),
        };
        let rows = vec![row([1.0, 4.0]), row([1.0, 2.0]), row([0.5, 8.0])];
        let report = Report { sizes: vec![8, 3 << 20], rows, start_up_seconds: Some(0.02) };
        let expected = "\
| times as fast | against |  8 B | 3 MiB | mean | target             | result     |
| ------------- | ------- | ---: | ----: | ---: | ------------------ | ---------- |
| sum           | MPI     | 1.00 |  4.00 | 2.00 | mean 1.5, each 0.9 | met        |
| sum           | MPI     | 1.00 |  2.00 | 1.41 | mean 1.5, each 0.9 | **missed** |
| sum           | MPI     | 0.50 |  8.00 | 2.00 | mean 1.5, each 0.9 | **missed** |

8 ranks start in 20 ms, against a target of 100 ms: met. Targets met: 2 of 4.
";
        assert_eq!(report.gains(), expected);
    }
}
