//! The relay's speed targets, as ratios to tuned Debezium with the same reply time.

use super::contender::{Contender, FCM_REPLY_MS, QUICK_REPLY_MS, Trial};
use crate::{
    figures::{Case, Metric},
    targets::{
        self,
        Bound::{self, AtLeast, AtMost},
        Verdict,
    },
};

const WITH_HOLD: Trial = Trial { reply_ms: QUICK_REPLY_MS, contender: Contender::RelayHold };
const WITHOUT_HOLD: Trial = Trial { reply_ms: FCM_REPLY_MS, contender: Contender::Relay };

const TARGETS: [(Metric, &[Trial], Bound); 7] = [
    (Metric::LatencyP50Ms, &[WITH_HOLD, WITHOUT_HOLD], AtMost(0.4)),
    (Metric::LatencyP99Ms, &[WITH_HOLD, WITHOUT_HOLD], AtMost(0.5)),
    (Metric::RowsPerSecond, &[WITH_HOLD], AtLeast(1.1)),
    (Metric::MysqlCpuUsPerRow, &[WITH_HOLD], AtMost(1.0)),
    (Metric::RowsPerSecond, &[WITHOUT_HOLD], AtLeast(0.95)),
    (Metric::OwnCpuUsPerRow, &[WITH_HOLD, WITHOUT_HOLD], AtMost(0.75)),
    (Metric::PeakMemoryMb, &[WITH_HOLD, WITHOUT_HOLD], AtMost(0.1)),
];

/// Leaves out the targets whose figures were not both measured.
pub(super) fn judge(medians: &[Case]) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    for (metric, trials, target) in TARGETS {
        for &relay in trials {
            let debezium = Trial { contender: Contender::Debezium, ..relay };
            verdicts.extend(targets::judge(medians, metric, &relay.to_string(), &debezium.to_string(), target));
        }
    }
    verdicts
}
