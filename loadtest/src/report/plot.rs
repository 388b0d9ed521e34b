//! Lines and bars, as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::{mib, rounded};
use crate::{Latency, Outcome, Sample};

const WIDTH: u32 = 720;
const TITLE: (&str, u32) = ("sans-serif", 20);
const LABEL: (&str, u32) = ("sans-serif", 16);
const GREY: RGBColor = RGBColor(160, 160, 160);
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    GREY,
];

type Series = (String, Vec<(f64, f64)>);
type Line = (&'static str, fn(&Sample) -> Option<f64>);

pub struct Plot {
    title: String,
    x_label: fn(&f64) -> String,
    x_labels: usize,
    y_unit: &'static str,
    /// The values are then exponents of ten.
    logarithmic: bool,
    series: Vec<Series>,
}

impl Plot {
    pub fn latency(title: &str, outcome: &Outcome) -> Self {
        Self::over_time(title, "ms", outcome, &[("p99", |at| at.p99_ms), ("p50", |at| at.p50_ms)])
    }

    pub fn throughput(title: &str, outcome: &Outcome) -> Self {
        Self::over_time(title, "a second", outcome, &[("entries", |at| Some(at.per_second))])
    }

    pub fn memory(title: &str, outcome: &Outcome) -> Self {
        let server: Line = ("server", |at| at.server_resident_bytes.map(mib));
        Self::over_time(title, "MiB", outcome, &[server, ("generator", |at| Some(mib(at.generator_resident_bytes)))])
    }

    fn over_time(title: &str, y_unit: &'static str, outcome: &Outcome, lines: &[Line]) -> Self {
        let series = |&(name, value): &Line| {
            (name.to_owned(), outcome.timeline.iter().filter_map(|at| Some((at.seconds, value(at)?))).collect())
        };
        Self {
            title: title.to_owned(),
            x_label: |seconds| format!("{} s", rounded(*seconds)),
            x_labels: 8,
            y_unit,
            logarithmic: false,
            series: lines.iter().map(series).collect(),
        }
    }

    pub fn percentiles<'a>(title: &str, lines: impl Iterator<Item = (&'a str, &'a Latency)>) -> Self {
        let series = |(name, latency): (&str, &Latency)| {
            (name.to_owned(), latency.curve.iter().map(|&(nines, ms)| (nines, ms.max(0.01).log10())).collect())
        };
        Self {
            title: title.to_owned(),
            x_label: |nines| {
                format!("p{:.*}", (*nines as usize).saturating_sub(2), 100.0 - 100.0 * 0.1f64.powf(*nines))
            },
            x_labels: 5,
            y_unit: "ms",
            logarithmic: true,
            series: lines.map(series).collect(),
        }
    }

    /// Nothing, where there is nothing to show.
    pub fn svg(&self) -> Result<String> {
        let points = || self.series.iter().flat_map(|(_, points)| points);
        let (least, most) = points().fold((f64::MAX, f64::MIN), |(least, most), &(_, y)| (y.min(least), y.max(most)));
        let (right, mut svg) = (points().map(|&(x, _)| x).fold(0.0, f64::max), String::new());
        let heights = if self.logarithmic { least.floor()..most.floor() + 1.0 } else { 0.0..most * 1.1 };
        if right > 0.0 && !heights.is_empty() {
            self.draw(&mut svg, right, heights)?;
        }
        Ok(svg)
    }

    fn draw(&self, svg: &mut String, right: f64, heights: Range<f64>) -> Result<()> {
        let area = canvas(svg, &self.title, 320)?;
        let legend = WIDTH as i32 - 44 - text_width(self.series.iter().map(|(name, _)| name));
        let y_labels = if self.logarithmic { (heights.end - heights.start) as usize + 1 } else { 6 };
        let mut chart = ChartBuilder::on(&area)
            .margin_top(48)
            .margin_left(8)
            .margin_right(WIDTH as i32 - legend + 16)
            .x_label_area_size(32)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..right, heights)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GREY.mix(0.3))
            .label_style(LABEL)
            .x_labels(self.x_labels)
            .x_label_formatter(&self.x_label)
            .y_labels(y_labels)
            .y_label_formatter(&|&value| rounded(if self.logarithmic { 10f64.powf(value) } else { value }))
            .y_desc(self.y_unit)
            .draw()?;
        for (((name, points), colour), y) in self.series.iter().zip(COLOURS.iter().cycle()).zip((56..).step_by(22)) {
            let style = colour.stroke_width(2);
            chart.draw_series(LineSeries::new(points.iter().copied(), style))?;
            area.draw(&PathElement::new([(legend, y), (legend + 18, y)], style))?;
            area.draw(&Text::new(name.as_str(), (legend + 24, y - 5), LABEL))?;
        }
        Ok(area.present()?)
    }
}

fn canvas<'a>(svg: &'a mut String, title: &str, height: u32) -> Result<DrawingArea<SVGBackend<'a>, Shift>> {
    let area = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE)?;
    area.draw(&Text::new(title, (12, 14), TITLE))?;
    Ok(area)
}

/// About that of the longest, in pixels. The font is the viewer's.
fn text_width<'a>(texts: impl Iterator<Item = &'a String>) -> i32 {
    texts.map(|text| text.chars().count() as i32 * 7).max().unwrap_or(0)
}

pub struct Bar {
    pub name: String,
    /// The least, the median and the greatest.
    pub values: [f64; 3],
    pub label: String,
    pub highlighted: bool,
    /// Shown as a mark across the bar.
    pub target: Option<f64>,
}

/// A bar up to each median, with a line over its range.
pub fn bars(title: &str, bars: &[Bar]) -> Result<String> {
    const ROW: i32 = 30;
    let extent = |bar: &Bar| bar.values[2].max(bar.target.unwrap_or(0.0));
    let (mut svg, greatest) = (String::new(), bars.iter().map(extent).fold(0.0, f64::max));
    if greatest > 0.0 {
        let area = canvas(&mut svg, title, 54 + ROW as u32 * bars.len() as u32)?;
        let left = 28 + text_width(bars.iter().map(|bar| &bar.name));
        let room = WIDTH as i32 - left - 28 - text_width(bars.iter().map(|bar| &bar.label));
        let x = |value: f64| left + (value / greatest * f64::from(room)).ceil() as i32;
        for (bar, y) in bars.iter().zip((60..).step_by(ROW as usize)) {
            let ([min, median, max], colour) = (bar.values.map(x), if bar.highlighted { COLOURS[0] } else { GREY });
            area.draw(&Text::new(bar.name.as_str(), (12, y - 5), LABEL))?;
            area.draw(&Rectangle::new([(left, y - 10), (median, y + 10)], colour.filled()))?;
            area.draw(&PathElement::new([(min, y), (max, y)], BLACK))?;
            if let Some(target) = bar.target.map(x) {
                area.draw(&PathElement::new([(target, y - 14), (target, y + 14)], COLOURS[1].stroke_width(3)))?;
            }
            area.draw(&Text::new(bar.label.as_str(), (x(extent(bar)) + 8, y - 5), LABEL))?;
        }
        area.present()?;
    }
    Ok(svg)
}
