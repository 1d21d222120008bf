//! The gains as an SVG chart: a panel for each case, and in it a line for each rival.

use super::report::{Report, Row, size_name};

const COLUMNS: usize = 3;
const PANEL: (f64, f64) = (320.0, 200.0);
/// The part of a panel that the lines are drawn in: left, top, width and height.
const PLOT: [f64; 4] = [40.0, 28.0, 256.0, 144.0];
const HEADER: f64 = 56.0;
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [&str; 6] = ["#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"];

pub fn svg(report: &Report) -> String {
    let panels: Vec<_> = report.rows.chunk_by(|a, b| a.title == b.title).collect();
    let mut rivals = Vec::new();
    for row in &report.rows {
        if !rivals.contains(&&row.rival) {
            rivals.push(&row.rival);
        }
    }
    let colour = |rival: &String| {
        COLOURS[rivals.iter().take_while(|&&other| other != rival).count() % COLOURS.len()]
    };
    let width = PANEL.0 * COLUMNS as f64;
    let height = HEADER + PANEL.1 * panels.len().div_ceil(COLUMNS) as f64;
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">"#
        ),
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        r#"<text x="12" y="20" font-size="14">How many times as fast ibcomm is. In the shaded part it loses.</text>"#.to_owned(),
    ];
    for (index, rival) in rivals.iter().enumerate() {
        let (x, colour) = (12 + 156 * index, colour(rival));
        svg.push(format!(r#"<rect x="{x}" y="36" width="16" height="4" fill="{colour}"/>"#));
        svg.push(format!(r#"<text x="{}" y="42">{rival}</text>"#, x + 22));
    }
    for (index, rows) in panels.into_iter().enumerate() {
        let x = PANEL.0 * (index % COLUMNS) as f64 + PLOT[0];
        let y = HEADER + PANEL.1 * (index / COLUMNS) as f64 + PLOT[1];
        svg.push(format!(r#"<g transform="translate({x} {y})">"#));
        svg.extend(panel(&report.sizes, rows, colour));
        svg.push("</g>".to_owned());
    }
    svg.join("\n") + "\n</svg>\n"
}

fn panel(sizes: &[u64], rows: &[Row], colour: impl Fn(&String) -> &'static str) -> Vec<String> {
    let [_, _, width, height] = PLOT;
    let powers = rows.iter().flat_map(|row| &row.gains).map(|gain| gain.log2());
    let low = powers.clone().fold(-1.0, f64::min).floor();
    let high = powers.fold(2.0, f64::max).ceil();
    let x = |index: usize| width * (index as f64 + 0.5) / sizes.len() as f64;
    let y = |gain: f64| height * (high - gain.log2()) / (high - low);

    let mut parts = vec![
        format!(r#"<text y="-10" font-weight="bold">{}</text>"#, rows[0].title),
        format!(
            r##"<rect y="{:.1}" width="{width}" height="{:.1}" fill="#f3e6e6"/>"##,
            y(1.0),
            height - y(1.0)
        ),
    ];
    for gain in (low as i32..=high as i32).map(|power| 2_f64.powi(power)) {
        let y = y(gain);
        parts.push(format!(r##"<path d="M0 {y:.1}H{width}" stroke="#ddd"/>"##));
        parts.push(format!(r#"<text x="-4" y="{:.1}" text-anchor="end">{gain}</text>"#, y + 4.0));
    }
    for (index, &bytes) in sizes.iter().enumerate() {
        let name = size_name(bytes).replace("iB", "").replace(' ', "");
        let (x, y) = (x(index), height + 14.0);
        parts.push(format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{name}</text>"#));
    }
    for row in rows {
        let point = |(index, &gain)| format!("{:.1},{:.1}", x(index), y(gain));
        let points: Vec<_> = row.gains.iter().enumerate().map(point).collect();
        let (points, colour) = (points.join(" "), colour(&row.rival));
        parts.push(format!(
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        ));
    }
    parts
}
