//! Turns values over time into SVG paths on a 1000 by 1000 canvas, which the page stretches to fit.

use std::time::Duration;

use minijinja::{Value, context};

use crate::health::SHORT_WINDOW as WINDOW;

const CANVAS: f64 = 1000.0;

pub struct Line {
    pub name: &'static str,
    /// The class that colours it.
    pub tone: &'static str,
    /// Each value with its age. `None` leaves a gap.
    pub points: Vec<(Duration, Option<f64>)>,
}

/// An axis reaches at least `least_top`, so that noise does not look like an incident.
#[derive(Clone, Copy)]
pub enum Axis {
    Linear { least_top: f64 },
    Logarithmic { bottom: f64, least_top: f64 },
}

impl Axis {
    /// The values of evenly spaced grid lines, from the bottom to the first round number above `highest`.
    fn ticks(self, highest: f64) -> Vec<f64> {
        match self {
            Self::Linear { least_top } => {
                let least_step = highest.max(least_top) / 4.0;
                let decade = 10f64.powf(least_step.log10().floor());
                let step = [1.0, 2.0, 5.0].map(|round| round * decade).into_iter().find(|step| *step >= least_step);
                (0..=4).map(|index| f64::from(index) * step.unwrap_or(10.0 * decade)).collect()
            }
            Self::Logarithmic { bottom, least_top } => {
                let decades = (highest.max(least_top) / bottom).log10().ceil() as i32;
                (0..=decades).map(|decade| bottom * 10f64.powi(decade)).collect()
            }
        }
    }

    /// From 0 at the bottom to 1 at `top`.
    fn height(self, value: f64, top: f64) -> f64 {
        match self {
            Self::Linear { .. } => value / top,
            Self::Logarithmic { bottom, .. } => (value.max(bottom) / bottom).log(top / bottom),
        }
    }
}

pub fn plot(title: &'static str, axis: Axis, label: fn(f64) -> String, lines: &[Line]) -> Value {
    let highest = lines.iter().flat_map(|line| &line.points).filter_map(|point| point.1).fold(0.0, f64::max);
    let ticks = axis.ticks(highest);
    let top = ticks.last().copied().unwrap_or(highest);
    let draw = |line: &Line| {
        let (stretches, dots) = paths(line, axis, top);
        context! { name => line.name, tone => line.tone, stretches, dots }
    };
    context! {
        title,
        ticks => ticks.into_iter().rev().map(label).collect::<Value>(),
        lines => lines.iter().map(draw).collect::<Value>(),
    }
}

/// The path of the line's stretches, and that of its points that stand alone, which are drawn thicker.
fn paths(line: &Line, axis: Axis, top: f64) -> (String, String) {
    let place = |(age, value): &(Duration, Option<f64>)| {
        let x = CANVAS * (1.0 - age.div_duration_f64(WINDOW)).max(0.0);
        let y = CANVAS * (1.0 - axis.height(value.unwrap_or_default(), top));
        format!("{x:.1},{y:.0}")
    };
    let (mut stretches, mut dots) = (String::new(), String::new());
    for run in line.points.split(|point| point.1.is_none()) {
        match run.iter().map(place).collect::<Vec<_>>().as_slice() {
            [] => {}
            [alone] => dots += &format!("M{alone}h0"),
            places => stretches += &format!("M{}", places.join(" ")),
        }
    }
    (stretches, dots)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_ends_at_a_round_number_above_its_values() {
        assert_eq!(Axis::Linear { least_top: 4.0 }.ticks(0.0), [0.0, 1.0, 2.0, 3.0, 4.0]);
        assert_eq!(Axis::Linear { least_top: 4.0 }.ticks(2100.0), [0.0, 1000.0, 2000.0, 3000.0, 4000.0]);
        assert_eq!(Axis::Logarithmic { bottom: 1.0, least_top: 10.0 }.ticks(101.0), [1.0, 10.0, 100.0, 1000.0]);
    }

    #[test]
    fn a_missing_value_breaks_the_line() {
        let points =
            vec![(WINDOW, Some(0.0)), (WINDOW / 2, Some(2.0)), (WINDOW / 4, None), (Duration::ZERO, Some(4.0))];
        let line = Line { name: "", tone: "", points };
        let (stretches, dots) = paths(&line, Axis::Linear { least_top: 4.0 }, 4.0);
        assert_eq!((&*stretches, &*dots), ("M0.0,1000 500.0,500", "M1000.0,0h0"));
    }
}
