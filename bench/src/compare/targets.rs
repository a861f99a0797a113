//! The project's speed targets, as ratios between two contenders.

use comfy_table::Table;
use serde::Serialize;

use super::{
    Contender::{self, Debezium, Relay, RelayHttp2, RelayOwnFcm, RelayOwnWebhook},
    Medians,
};
use crate::figures::{Metric, markdown};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

const TARGETS: [(Metric, Contender, Contender, Bound); 8] = [
    (Metric::LatencyP50Ms, Relay, Debezium, Bound::AtMost(0.5)),
    (Metric::LatencyP99Ms, Relay, Debezium, Bound::AtMost(1.0)),
    (Metric::RowsPerSecond, Relay, Debezium, Bound::AtLeast(1.3)),
    (Metric::OwnCpuUsPerRow, Relay, Debezium, Bound::AtMost(0.5)),
    (Metric::PeakMemoryMb, Relay, Debezium, Bound::AtMost(0.125)),
    (Metric::RowsPerSecond, RelayOwnFcm, Debezium, Bound::AtLeast(2.0)),
    (Metric::RowsPerSecond, RelayOwnWebhook, Debezium, Bound::AtLeast(2.0)),
    (Metric::RowsPerSecond, RelayHttp2, Relay, Bound::AtLeast(0.8)),
];

#[derive(Serialize)]
pub(super) struct Verdict {
    metric: Metric,
    contender: Contender,
    against: Contender,
    ratio: f64,
    target: Bound,
    met: bool,
}

/// Leaves out the targets whose figures were not both measured.
pub(super) fn judge(medians: &Medians) -> Vec<Verdict> {
    let verdict = |(metric, contender, against, target)| {
        let figure = |contender| medians.get(&contender)?.get(&metric).copied();
        let ratio = figure(contender)? / figure(against)?;
        let met = match target {
            Bound::AtMost(limit) => ratio <= limit,
            Bound::AtLeast(limit) => ratio >= limit,
        };
        Some(Verdict { metric, contender, against, ratio, target, met })
    };
    TARGETS.into_iter().filter_map(verdict).collect()
}

pub(super) fn table(verdicts: &[Verdict]) -> Table {
    let mut table = markdown(["figure", "of", "against", "ratio", "target", ""]);
    for verdict in verdicts {
        let target = match verdict.target {
            Bound::AtMost(limit) => format!("at most {limit}"),
            Bound::AtLeast(limit) => format!("at least {limit}"),
        };
        table.add_row([
            verdict.metric.heading(),
            verdict.contender.label(),
            verdict.against.label(),
            &format!("{:.3}", verdict.ratio),
            &target,
            if verdict.met { "met" } else { "MISSED" },
        ]);
    }
    table
}
