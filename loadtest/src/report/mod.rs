//! Results, for a terminal and for a browser.

mod html;
mod plot;

use std::time::Duration;

use anyhow::Result;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
pub use plot::{Bar, Plot, bars};

use crate::{Outcome, Plan, Sample};

/// It draws only on a terminal.
pub fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix}\n{bar:30} {elapsed:>4}  {msg}").expect("the template is valid");
    let bar = ProgressBar::new(1000).with_style(style);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(500));
    }
    bar
}

pub fn show_plan(progress: &ProgressBar, system: &str, plan: &Plan) {
    progress.set_prefix(format!("{} on {system}: {plan}", plan.scenario));
    progress.set_position(0);
    progress.set_message("starting");
}

/// A disturbance moves the bar itself.
pub(crate) fn show_sample(progress: &ProgressBar, sample: &Sample, plan: &Plan, disturbed: bool) {
    if !disturbed {
        progress.set_position((sample.seconds / plan.duration.as_secs_f64() * 1000.0) as u64);
    }
    let p99 = sample.p99_ms.map(|ms| format!(", p99 {} ms", rounded(ms))).unwrap_or_default();
    let memory = sample.server_resident_bytes.map(|bytes| format!(", {:.0} MiB", mib(bytes))).unwrap_or_default();
    progress.set_message(format!("{}/s{p99}{memory}", rounded(sample.per_second)));
}

/// Three significant digits, or a whole number up to 99,999.
pub fn rounded(value: f64) -> String {
    let (scaled, suffix) = match value {
        999_500.0.. => (value / 1e6, "M"),
        99_999.5.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let decimals = match scaled {
        _ if suffix.is_empty() && scaled.fract() == 0.0 => 0,
        99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{scaled:.decimals$}{suffix}")
}

/// Cores, as a percentage of one.
pub fn percent(busy: f64) -> String {
    format!("{:.0}%", busy * 100.0)
}

/// Rows in aligned columns.
pub fn columns(rows: &[Vec<String>]) -> String {
    Table::new().load_style(presets::NOTHING).add_rows(rows).trim_fmt()
}

/// The first row holds the headings.
pub fn markdown(rows: &[Vec<String>]) -> String {
    let line = |cells: &[String]| {
        let cell = |at: usize| cells.get(at).map(|cell| cell.replace('|', "\\|")).unwrap_or_default();
        format!("| {} |\n", (0..rows[0].len()).map(cell).collect::<Vec<_>>().join(" | "))
    };
    let mut lines: Vec<_> = rows.iter().map(|row| line(row)).collect();
    lines.insert(1, format!("|{}\n", "---|".repeat(rows[0].len())));
    lines.concat()
}

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / 1048576.0
}

fn rows(outcome: &Outcome) -> Vec<Vec<String>> {
    let mut rows = vec![("scenario", format!("{}: {}", outcome.plan.scenario, outcome.plan))];
    rows.extend(outcome.figures.iter().map(|figure| (figure.name, figure.to_string())));
    rows.extend(outcome.latency.iter().map(|latency| {
        let [p50, p90, p99, p999, max] =
            [latency.p50_ms, latency.p90_ms, latency.p99_ms, latency.p999_ms, latency.max_ms].map(rounded);
        ("latency, ms", format!("p50 {p50}   p90 {p90}   p99 {p99}   p99.9 {p999}   max {max}"))
    }));
    rows.push(("verified", format!("{} entries, none missing, repeated or wrong", outcome.verified)));
    let server = outcome.server_busy.map(|busy| format!("server {}, ", percent(busy))).unwrap_or_default();
    rows.push(("busy, of one core", format!("{server}generator {}", percent(outcome.generator_busy))));
    rows.push(("measured", format!("{} s, every entry synced and encrypted", rounded(outcome.seconds))));
    rows.into_iter().map(|(name, value)| vec![name.to_owned(), value]).collect()
}

pub(crate) fn table(outcome: &Outcome) -> String {
    columns(&rows(outcome))
}

pub(crate) fn page(outcome: &Outcome) -> Result<String> {
    let plots = [
        Plot::percentiles("Latency by percentile", outcome.latency.iter().map(|latency| ("Fascicle", latency))),
        Plot::latency("Latency", outcome),
        Plot::throughput("Throughput", outcome),
        Plot::memory("Memory", outcome),
    ];
    let mut body = html::table(&rows(outcome));
    for plot in plots {
        body += &plot.svg()?;
    }
    Ok(html::page(&format!("Fascicle load test: {}", outcome.plan.scenario), &body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let values = [0.0, 0.256, 9.999, 48.25, 5000.0, 12_345.6, 263_400.0, 999_999.0, 12_340_000.0];
        assert_eq!(values.map(rounded), ["0", "0.26", "10.0", "48.2", "5000", "12346", "263k", "1.00M", "12.3M"]);
    }
}
