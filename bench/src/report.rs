//! The comparison as a table, and as a page with plots.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fascicle_loadtest::report::{Plot, columns, html, percent, rounded};

use crate::standing::{Score, Spread, Standing};

const HEADINGS: [&str; 10] =
    ["system", "median", "range", "runs", "ratio", "synced", "encrypted", "p99 ms", "server", "generator"];

pub fn table(standing: &Standing) -> String {
    let notes = notes(standing).into_iter().map(|note| format!("\n {note}")).collect::<String>();
    format!("{}\n{}{notes}", title(standing), columns(&rows(standing)))
}

/// Writes `report.html`, `results.json` and each plot, and returns the path of the first.
pub fn write(standings: &[Standing], folder: &Path) -> Result<PathBuf> {
    let write = |name: &str, text: &str| {
        let path = folder.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display())).map(|()| path)
    };
    let mut body = String::new();
    for standing in standings {
        body += &format!("<h2>{}</h2>\n{}", html::escape(&title(standing)), html::table(&rows(standing)));
        body.extend(notes(standing).iter().map(|note| format!("<p>{}</p>\n", html::escape(note))));
        let scenario = standing.scenario;
        let bar = |score: &Score| {
            let Spread { median, min, max } = score.spread?;
            Some((score.name.clone(), [min, median, max]))
        };
        let bars: Vec<_> = standing.systems.iter().filter_map(bar).collect();
        let latency =
            Plot::percentiles(&format!("{scenario}: latency"), standing.systems.iter().filter_map(Score::typical));
        let plots = [
            (
                format!("{scenario}.svg"),
                fascicle_loadtest::report::bars(&format!("{scenario}: {}", unit(standing)), &bars)?,
            ),
            (format!("{scenario}-latency.svg"), latency.svg()?),
        ];
        for (name, svg) in plots.iter().filter(|(_, svg)| !svg.is_empty()) {
            write(name, svg)?;
            body += svg;
        }
    }
    write("results.json", &serde_json::to_string_pretty(standings)?)?;
    write("report.html", &html::page("Fascicle and its peers", &body))
}

fn unit(standing: &Standing) -> &'static str {
    standing.systems.iter().find_map(Score::typical).map_or("", |run| run.figures[0].unit)
}

fn title(standing: &Standing) -> String {
    let ratio = standing.ratio.zip(standing.peer.as_ref()).map(|(ratio, peer)| format!(": {ratio:.2}x {peer}"));
    format!("{}, in {}{}", standing.scenario, unit(standing), ratio.unwrap_or_default())
}

fn rows(standing: &Standing) -> Vec<Vec<String>> {
    let row = |score: &Score| {
        let (Some(spread), Some(run)) = (score.spread, score.typical()) else {
            return vec![score.name.clone(), "failed".into()];
        };
        let yes = |is: bool| if is { "yes" } else { "no" }.to_owned();
        vec![
            score.name.clone(),
            rounded(spread.median),
            format!("{} to {}", rounded(spread.min), rounded(spread.max)),
            score.runs.len().to_string(),
            score.ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default(),
            yes(run.system.synced),
            yes(run.system.encrypted),
            run.latency.as_ref().map(|latency| rounded(latency.p99_ms)).unwrap_or_default(),
            run.server_busy.map(percent).unwrap_or_default(),
            percent(run.generator_busy),
        ]
    };
    [HEADINGS.map(String::from).to_vec()].into_iter().chain(standing.systems.iter().map(row)).collect()
}

/// What the table has no column for: the work, further figures, and failures.
fn notes(standing: &Standing) -> Vec<String> {
    let mut notes = Vec::new();
    let ours = standing.systems[0].typical().map(|run| run.plan.to_string());
    for Score { name, runs, failures, .. } in &standing.systems {
        if let Some(run) = runs.get(runs.len() / 2) {
            let work = run.plan.to_string();
            if notes.is_empty() || (Some(&work) != ours.as_ref() && run.plan.batch > 1) {
                notes.push(format!("{name}: {work}"));
            }
            if run.figures[0].name.ends_with("at least") {
                notes.push(format!("{name}: held the largest size that was tried"));
            }
            for (index, figure) in run.figures.iter().enumerate().skip(1) {
                let spread = Spread::of(runs.iter().map(|run| run.figures[index].value));
                notes.extend(
                    spread.map(|spread| format!("{name}: {}: {} {}", figure.name, rounded(spread.median), figure.unit)),
                );
            }
        }
        notes.extend(failures.iter().map(|failure| format!("{name} failed: {failure}")));
    }
    notes
}
