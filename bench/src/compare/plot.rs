//! The headline figures as an SVG: a panel of bars for each.

use super::{HEADLINE, Medians, Trial};
use crate::figures::{Metric, Rounded};

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 490;
const LABEL_WIDTH: f64 = 230.0;
const LONGEST_BAR: f64 = 190.0;
const LINE_HEIGHT: usize = 22;
/// A bar this many times the next longest is broken off, or the others could not be told apart.
const OUTLIER: f64 = 10.0;

type Bars = Vec<(Trial, f64)>;

pub(super) fn svg(medians: &Medians) -> String {
    let bars = |metric| -> Bars {
        medians.iter().filter_map(|(trial, figures)| Some((*trial, *figures.get(&metric)?))).collect()
    };
    let panels: Vec<(Metric, Bars)> =
        HEADLINE.into_iter().map(|metric| (metric, bars(metric))).filter(|(_, bars)| !bars.is_empty()).collect();

    let (mut body, mut height) = (String::new(), 0);
    for row in panels.chunks(COLUMNS) {
        for (column, (metric, bars)) in row.iter().enumerate() {
            let left = column * PANEL_WIDTH;
            body += &format!("<g transform='translate({left} {height})'>\n{}</g>\n", panel(*metric, bars));
        }
        height += (row.iter().map(|(_, bars)| bars.len()).max().unwrap_or_default() + 2) * LINE_HEIGHT;
    }
    let (width, height) = (COLUMNS * PANEL_WIDTH, height + LINE_HEIGHT / 2);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='12' fill='#1f2328'>\n\
         <title>outbox-relay beside Debezium</title>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}

fn panel(metric: Metric, bars: &Bars) -> String {
    let mut values: Vec<f64> = bars.iter().map(|(_, value)| *value).collect();
    values.sort_by(f64::total_cmp);
    let full_scale = match values[..] {
        [.., next, longest] if longest > next * OUTLIER && values.len() > 2 => next * 1.5,
        _ => values[values.len() - 1],
    };
    let better = if metric == Metric::RowsPerSecond { "more" } else { "less" };
    let mut svg = format!(
        "<text x='12' y='26' font-weight='bold'>{} <tspan font-weight='normal' fill='#656d76'>({better} is better)</tspan></text>\n",
        metric.heading()
    );
    for (line, (trial, value)) in bars.iter().enumerate() {
        let top = 36 + line * LINE_HEIGHT;
        let (baseline, length) = (top + 12, (value / full_scale).min(1.0) * LONGEST_BAR);
        let colour = if trial.contender.peer_settings().is_some() { "#9aa4af" } else { "#0969da" };
        svg += &format!(
            "<text x='{}' y='{baseline}' text-anchor='end'>{}</text>\
             <rect x='{LABEL_WIDTH}' y='{top}' width='{length:.1}' height='16' fill='{colour}'/>\
             <text x='{:.1}' y='{baseline}'>{}</text>\n",
            LABEL_WIDTH - 8.0,
            trial,
            LABEL_WIDTH + length + 6.0,
            Rounded(*value),
        );
        if *value > full_scale {
            let gap = LABEL_WIDTH + LONGEST_BAR * 0.85;
            svg += &format!("<path d='M{gap} {top}h5l-6 16h-5z' fill='white'/>\n");
        }
    }
    svg
}
