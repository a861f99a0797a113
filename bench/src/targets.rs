//! Judges a speed target, which is a ratio between two lines of a table.

use std::fmt;

use comfy_table::Table;
use serde::Serialize;

use crate::figures::{Case, Metric, markdown};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Bound {
    fn allows(self, ratio: f64) -> bool {
        match self {
            Self::AtMost(limit) => ratio <= limit,
            Self::AtLeast(limit) => ratio >= limit,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtMost(limit) => write!(formatter, "at most {limit}"),
            Self::AtLeast(limit) => write!(formatter, "at least {limit}"),
        }
    }
}

#[derive(Serialize)]
pub struct Verdict {
    metric: Metric,
    of: String,
    against: String,
    ratio: f64,
    target: Bound,
    met: bool,
}

/// `of` and `against` name two of the `cases`. There is no verdict unless both have the figure.
pub fn judge(cases: &[Case], metric: Metric, of: &str, against: &str, target: Bound) -> Option<Verdict> {
    let figure = |name| cases.iter().find(|case| case.name == name)?.figures.get(&metric);
    let ratio = figure(of)? / figure(against)?;
    Some(Verdict { metric, of: of.into(), against: against.into(), ratio, target, met: target.allows(ratio) })
}

pub fn print(verdicts: &[Verdict]) {
    if !verdicts.is_empty() {
        println!("{}\n", table(verdicts));
    }
}

fn table(verdicts: &[Verdict]) -> Table {
    let mut table = markdown(["figure", "of", "against", "ratio", "target", ""]);
    for verdict in verdicts {
        table.add_row([
            verdict.metric.heading(),
            &verdict.of,
            &verdict.against,
            &format!("{:.3}", verdict.ratio),
            &verdict.target.to_string(),
            if verdict.met { "met" } else { "MISSED" },
        ]);
    }
    table
}
