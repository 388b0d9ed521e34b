//! A case's two sizes side by side.

use fascicle_loadtest::report::{self, columns, percent, rounded};
use serde::Serialize;

use super::Case;
use super::stage::{Cost, Steps};

/// A smaller time counts as this much, since CPU time comes in ticks of 10 ms.
const NOISE_MS: f64 = 30.0;
const MOST_GROWTH: f64 = 10.0;

#[derive(Serialize)]
pub struct Table {
    case: Case,
    sizes: [u32; 2],
    unit: &'static str,
    steps: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    step: String,
    small: Option<Cost>,
    large: Option<Cost>,
    /// The largest of the factors by which time, CPU time and memory grew.
    growth: Option<f64>,
    failures: Vec<String>,
}

impl Table {
    pub fn new(case: Case, sizes: [u32; 2], small: Steps, large: Steps) -> Self {
        let mut steps = Vec::<Row>::new();
        for (step, _) in large.iter().chain(&small) {
            if steps.iter().any(|row| row.step == *step) {
                continue;
            }
            let both = [&small, &large].map(|steps| Some(steps.iter().find(|(name, _)| name == step)?.1.clone()));
            let failed =
                |(outcome, size): (&Option<Result<_, _>>, _)| Some(format!("at {size}: {}", outcome.clone()?.err()?));
            let failures = both.iter().zip(sizes).filter_map(failed).collect();
            let [small, large] = both.map(|outcome| outcome?.ok());
            let growth = small.zip(large).map(|(small, large)| {
                let time = (large.ms / small.ms.max(NOISE_MS)).max(large.cpu_ms / small.cpu_ms.max(NOISE_MS));
                time.max(large.peak_mib / small.peak_mib)
            });
            steps.push(Row { step: step.clone(), small, large, growth, failures });
        }
        Self { case, sizes, unit: case.size().1, steps }
    }

    pub fn is_whole(&self) -> bool {
        self.steps.iter().all(|row| row.failures.is_empty())
    }

    pub fn text(&self) -> String {
        format!("{}\n{}\n{}", self.title(), columns(&self.rows()), self.failures())
    }

    fn title(&self) -> String {
        let [small, large] = self.sizes.map(|size| rounded(size.into()));
        format!("{}: {small} → {large} {}", crate::name(self.case), self.unit)
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let row = |row: &Row| {
            let both = |figure: fn(Cost) -> f64| {
                [row.small, row.large].map(|cost| cost.map_or("-".into(), |cost| rounded(figure(cost)))).join(" → ")
            };
            let growth = match row.growth {
                Some(growth) if growth > MOST_GROWTH => format!("**{growth:.1}x**"),
                Some(growth) => format!("{growth:.1}x"),
                None => "failed".into(),
            };
            let busy = row.large.map(|cost| percent((cost.generator_cpu_ms / cost.ms).min(1.0))).unwrap_or_default();
            vec![row.step.clone(), both(|at| at.ms), both(|at| at.cpu_ms), both(|at| at.peak_mib), growth, busy]
        };
        let headings = ["Step", "Time, ms", "CPU, ms", "Peak, MiB", "Growth", "Generator busy"];
        [headings.map(String::from).to_vec()].into_iter().chain(self.steps.iter().map(row)).collect()
    }

    fn failures(&self) -> String {
        let failures = self.steps.iter().flat_map(|row| row.failures.iter().map(move |why| (&row.step, why)));
        failures.map(|(step, why)| format!("- \"{step}\" failed {why}\n")).collect()
    }
}

/// The steps that grew faster than their size, the worst first.
pub fn steepest(tables: &[Table]) -> String {
    let rows = tables.iter().flat_map(|table| table.steps.iter().map(move |row| (table.case, row)));
    let mut steep: Vec<_> = rows
        .filter_map(|(case, row)| Some((row.growth.filter(|&growth| growth > MOST_GROWTH)?, case, &row.step)))
        .collect();
    steep.sort_by(|a, b| b.0.total_cmp(&a.0));
    let lines = steep.iter().map(|(growth, case, step)| format!("- {growth:.1}x in {}: {step}\n", crate::name(*case)));
    match lines.collect::<String>() {
        lines if lines.is_empty() => "No step that finished grew more than ten times.\n".into(),
        lines => format!("These grew more than ten times:\n\n{lines}"),
    }
}

pub fn markdown(tables: &[Table]) -> String {
    let section =
        |table: &Table| format!("\n### {}\n\n{}\n{}", table.title(), report::markdown(&table.rows()), table.failures());
    (steepest(tables) + &tables.iter().map(section).collect::<String>()).replace("\n\n\n", "\n\n")
}
