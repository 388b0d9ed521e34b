//! Line plots, as SVG.

use anyhow::Result;
use plotters::prelude::*;

use super::rounded;
use crate::Outcome;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct Plot {
    title: String,
    x_label: fn(&f64) -> String,
    x_labels: usize,
    y_unit: &'static str,
    series: Vec<Series>,
}

impl Plot {
    pub fn over_time(title: &str, y_unit: &'static str, series: Vec<Series>) -> Self {
        Self {
            title: title.to_owned(),
            x_label: |seconds| format!("{} s", rounded(*seconds)),
            x_labels: 8,
            y_unit,
            series,
        }
    }

    /// One line for each outcome that has latencies.
    pub fn percentiles<'a>(title: &str, outcomes: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let series = |outcome: &Outcome| {
            Some(Series { name: outcome.system.name.clone(), points: outcome.latency.as_ref()?.curve.clone() })
        };
        Self {
            title: title.to_owned(),
            x_label: |nines| {
                format!("p{:.*}", (*nines as usize).saturating_sub(2), 100.0 - 100.0 * 0.1f64.powf(*nines))
            },
            x_labels: 5,
            y_unit: "ms",
            series: outcomes.into_iter().filter_map(series).collect(),
        }
    }

    /// Nothing, where there is nothing to show.
    pub fn svg(&self) -> Result<String> {
        let points = self.series.iter().flat_map(|series| &series.points);
        let (right, top) = points.fold((0.0, 0.0), |(right, top), &(x, y)| (x.max(right), y.max(top)));
        let mut svg = String::new();
        if right > 0.0 && top > 0.0 {
            self.draw(SVGBackend::with_string(&mut svg, (560, 340)).into_drawing_area(), right, top)?;
        }
        Ok(svg)
    }

    fn draw(&self, area: DrawingArea<SVGBackend<'_>, plotters::coord::Shift>, right: f64, top: f64) -> Result<()> {
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, ("sans-serif", 20))
            .margin(12)
            .margin_right(28)
            .x_label_area_size(28)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..right, 0.0..top * 1.1)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_labels(self.x_labels)
            .x_label_formatter(&self.x_label)
            .y_labels(6)
            .y_label_formatter(&|value| rounded(*value))
            .y_desc(self.y_unit)
            .draw()?;
        for (series, colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(series.points.iter().copied(), style))?
                .label(&series.name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15)).background_style(WHITE.mix(0.8));
        legend.draw()?;
        Ok(area.present()?)
    }
}

/// A bar for each name's median, with a line over its range. Each has its least, median and greatest value.
pub fn bars(title: &str, bars: &[(String, [f64; 3])]) -> Result<String> {
    const ROW: i32 = 34;
    const LEFT: i32 = 140;
    let (mut svg, greatest) = (String::new(), bars.iter().map(|(_, [.., max])| *max).fold(0.0, f64::max));
    if greatest > 0.0 {
        let area = SVGBackend::with_string(&mut svg, (560, 56 + ROW as u32 * bars.len() as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        area.draw(&Text::new(title, (LEFT, 12), ("sans-serif", 20)))?;
        for (row, (name, values)) in (0..).zip(bars) {
            let ([min, median, max], y) =
                (values.map(|value| LEFT + (value / greatest * 350.0) as i32), 60 + ROW * row);
            area.draw(&Text::new(name.as_str(), (8, y - 6), ("sans-serif", 16)))?;
            area.draw(&Rectangle::new([(LEFT, y - 11), (median, y + 11)], COLOURS[row.min(1) as usize].filled()))?;
            area.draw(&PathElement::new([(min, y), (max, y)], BLACK.stroke_width(2)))?;
            area.draw(&Text::new(rounded(values[1]), (max + 8, y - 6), ("sans-serif", 16)))?;
        }
        area.present()?;
    }
    Ok(svg)
}
