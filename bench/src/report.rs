//! The comparison as tables for a terminal, and as Markdown with plots.

use anyhow::Result;
use clap::ValueEnum;
use fascicle_loadtest::report::{Bar, Plot, bars, columns, markdown, percent, rounded};

use crate::contest::{Contest, Row};
use crate::output::Output;
use crate::standing::{Bound, Score, Spread, Standing, Verdict};

pub fn table(standing: &Standing) -> String {
    format!("{}\n{}\n{}", title(&standing.verdict), columns(&rows(standing)), notes(standing))
}

pub fn summary(standings: &[Standing]) -> String {
    columns(&summary_rows(standings.iter().map(|standing| &standing.verdict)))
}

/// Writes the last scenario's files, and the report. That also has each scenario which only an earlier run measured.
pub fn write(standings: &[Standing], output: &Output) -> Result<()> {
    output.write("results.json", &serde_json::to_string_pretty(standings)?)?;
    if let Some(standing) = standings.last() {
        output.write(&format!("{}.json", standing.verdict.name), &serde_json::to_string_pretty(standing)?)?;
        output.write(&format!("{}.md", standing.verdict.name), &section(standing, output)?)?;
    }
    let names = Row::value_variants().iter().flat_map(|&row| Contest::of(row, true)).map(|contest| contest.name());
    let verdicts: Vec<Verdict> =
        names.filter_map(|name| serde_json::from_str(&output.read(&format!("{name}.json"))?).ok()).collect();
    let bar = |verdict: &Verdict| {
        let (ratio, peer) = verdict.ratio.zip(verdict.peer.as_ref())?;
        let (name, label) = (verdict.name.clone(), format!("{} {peer}", times(ratio)));
        Some(Bar {
            name,
            values: [ratio; 3],
            label,
            highlighted: verdict.met == Some(true),
            target: verdict.target_ratio,
        })
    };
    let title = "Fascicle against the best peer (blue: target met; mark: target)";
    let plot = output.plot("summary", &bars(title, &verdicts.iter().filter_map(bar).collect::<Vec<_>>())?)?;
    let sections: String = verdicts.iter().filter_map(|verdict| output.read(&format!("{}.md", verdict.name))).collect();
    output.write("report.md", &format!("{}\n\n{}{plot}{sections}", machine(), markdown(&summary_rows(verdicts.iter()))))
}

fn machine() -> String {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let (processors, kernel) = (read("/proc/cpuinfo"), read("/proc/sys/kernel/osrelease"));
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("Measured on {cores} cores of {}, with Linux {}.", model.unzip().1.unwrap_or("a processor"), kernel.trim())
}

fn section(standing: &Standing, output: &Output) -> Result<String> {
    let (Verdict { name, unit, less_is_better, .. }, systems) = (&standing.verdict, &standing.systems);
    let bar = |score: &Score| {
        let (Spread { median, min, max }, highlighted) = (score.spread?, score.entrant.is_ours());
        Some(Bar { name: score.label(), values: [min, median, max], label: rounded(median), highlighted, target: None })
    };
    let better = if *less_is_better { "less" } else { "more" };
    let medians =
        bars(&format!("{name}: {unit} ({better} is better)"), &systems.iter().filter_map(bar).collect::<Vec<_>>())?;
    let labels: Vec<_> = systems.iter().map(Score::label).collect();
    let latencies =
        labels.iter().zip(systems).filter_map(|(label, score)| Some((&**label, score.typical()?.latency.as_ref()?)));
    let latencies = Plot::percentiles(&format!("{name}: latency"), latencies).svg()?;
    let plots = output.plot(name, &medians)? + &output.plot(&format!("{name}-latency"), &latencies)?;
    Ok(format!("\n## {}\n\n{}\n{}{plots}", title(&standing.verdict), markdown(&rows(standing)), notes(standing)))
}

fn title(verdict: &Verdict) -> String {
    format!("{}, in {}", verdict.name, verdict.unit)
}

fn times(ratio: f64) -> String {
    format!("{ratio:.*}x", if ratio < 10.0 { 2 } else { 0 })
}

fn yes(is: bool) -> String {
    if is { "Yes" } else { "No" }.into()
}

fn summary_rows<'a>(verdicts: impl Iterator<Item = &'a Verdict>) -> Vec<Vec<String>> {
    let row = |verdict: &Verdict| {
        let figure = |value: Option<f64>| value.map_or("failed".into(), rounded);
        let bounds = verdict.bounds.iter().map(|Bound { most, unit, .. }| format!("{most} {unit}"));
        vec![
            verdict.name.clone(),
            verdict.unit.clone(),
            figure(verdict.ours),
            verdict.peer.as_ref().map(|peer| format!("{} ({peer})", figure(verdict.theirs))).unwrap_or_default(),
            verdict.ratio.map(times).unwrap_or_default(),
            verdict
                .target_ratio
                .map(|ratio| format!("{ratio}x"))
                .into_iter()
                .chain(bounds)
                .collect::<Vec<_>>()
                .join(", "),
            verdict.met.map_or("Not judged".into(), yes),
        ]
    };
    let headings = ["Scenario", "Figure", "Fascicle", "Best peer", "Ratio", "Target", "Met"];
    [headings.map(String::from).to_vec()].into_iter().chain(verdicts.map(row)).collect()
}

fn rows(standing: &Standing) -> Vec<Vec<String>> {
    let row = |score: &Score| {
        let (Some(spread), Some(run)) = (score.spread, score.typical()) else {
            return vec![score.label(), "failed".into()];
        };
        let is_server = run.generator_busy.is_some();
        let promise = |is| if is_server { yes(is) } else { String::new() };
        vec![
            score.label(),
            rounded(spread.median),
            if score.runs.len() > 1 { spread.range() } else { String::new() },
            score.runs.len().to_string(),
            score.ratio.map(times).unwrap_or_default(),
            promise(run.system.synced),
            promise(run.system.encrypted),
            run.latency.as_ref().map(|latency| rounded(latency.p99_ms)).unwrap_or_default(),
            run.server_busy.map(percent).unwrap_or_default(),
            run.generator_busy.map(percent).unwrap_or_default(),
        ]
    };
    let headings =
        ["System", "Median", "Range", "Runs", "Our ratio", "Synced", "Encrypted", "p99, ms", "Server", "Generator"];
    let rows: Vec<_> = standing.systems.iter().map(row).collect();
    let is_used =
        |&(column, _): &(usize, &String)| rows.iter().any(|row| row.get(column).is_some_and(|cell| !cell.is_empty()));
    let used = |row: &Vec<String>| row.iter().enumerate().filter(is_used).map(|(_, cell)| cell.clone()).collect();
    [&headings.map(String::from).to_vec()].into_iter().chain(&rows).map(used).collect()
}

/// What the table has no column for: the work, further figures, and failures.
fn notes(standing: &Standing) -> String {
    let ours = standing.systems[0].typical().map(|run| &run.work);
    let note = |(index, score): (usize, &Score)| {
        let mut parts = Vec::new();
        if let Some(run) = score.typical() {
            parts.extend((index == 0 || Some(&run.work) != ours).then(|| run.work.clone()));
            parts.extend(score.is_lower_bound().then(|| "held the largest size tried".into()));
            let further = run.figures[1..].iter().filter_map(|figure| score.figure(figure.name));
            parts.extend(further.map(|figure| format!("{}: {figure}", figure.name)));
        }
        parts.extend(score.failures.iter().map(|failure| format!("a run failed: {failure}")));
        (!parts.is_empty()).then(|| format!("- {}: {}.\n", score.label(), parts.join("; ")))
    };
    let sse = standing.sse_ratio().map(|ratio| format!("- Over SSE, Fascicle has {} Durable Streams.\n", times(ratio)));
    standing.systems.iter().enumerate().filter_map(note).chain(sse).collect()
}
