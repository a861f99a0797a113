//! Measured values, and tables of them.

use std::{collections::BTreeMap, fmt, time::Duration};

use comfy_table::{Table, presets::ASCII_MARKDOWN};
use serde::Serialize;

/// In the order of a table's columns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    LatencyP50Ms,
    LatencyP99Ms,
    RowsPerSecond,
    RequestsPerSecond,
    ReceiptsPerSecond,
    DrainSeconds,
    OwnCpuUsPerRow,
    MysqlCpuUsPerRow,
    ReceiverCpuUsPerRow,
    JitCpuUsPerRow,
    PeakMemoryMb,
    BinlogBytesPerRow,
    CommitsPerSecond,
    TransactionP50Ms,
    TransactionP99Ms,
    IdleOwnCpuPercent,
    IdleMysqlCpuPercent,
    IdleQueriesPerSecond,
    ResponseP50Ms,
    ResponseP99Ms,
    MysqlConnections,
    ReceiverConnections,
    FirstArrivedMs,
    TenthArrivedMs,
    NineTenthsArrivedMs,
    AllSentMs,
    TokensClearedAfterMs,
    ElapsedMs,
    Rows,
    CallsOnSmall,
    CallsOnLarge,
    ExaminedPerCallOnSmall,
    ExaminedPerCallOnLarge,
}

impl Metric {
    pub fn heading(self) -> &'static str {
        match self {
            Self::LatencyP50Ms => "p50 latency, ms",
            Self::LatencyP99Ms => "p99 latency, ms",
            Self::RowsPerSecond => "drain, rows/s",
            Self::RequestsPerSecond => "requests/s",
            Self::ReceiptsPerSecond => "receipts/s",
            Self::DrainSeconds => "drain, s",
            Self::OwnCpuUsPerRow => "own CPU, µs/row",
            Self::MysqlCpuUsPerRow => "MySQL CPU, µs/row",
            Self::ReceiverCpuUsPerRow => "receiver CPU, µs/row",
            Self::JitCpuUsPerRow => "JIT CPU, µs/row",
            Self::PeakMemoryMb => "peak memory, MB",
            Self::BinlogBytesPerRow => "binlog, B/row",
            Self::CommitsPerSecond => "commits/s",
            Self::TransactionP50Ms => "p50 transaction, ms",
            Self::TransactionP99Ms => "p99 transaction, ms",
            Self::IdleOwnCpuPercent => "idle own CPU, %",
            Self::IdleMysqlCpuPercent => "idle MySQL CPU, %",
            Self::IdleQueriesPerSecond => "idle queries/s",
            Self::ResponseP50Ms => "p50 response, ms",
            Self::ResponseP99Ms => "p99 response, ms",
            Self::MysqlConnections => "most MySQL connections",
            Self::ReceiverConnections => "most receiver connections",
            Self::FirstArrivedMs => "first arrived, ms",
            Self::TenthArrivedMs => "10 % arrived, ms",
            Self::NineTenthsArrivedMs => "90 % arrived, ms",
            Self::AllSentMs => "all SENT, ms",
            Self::TokensClearedAfterMs => "then tokens cleared, ms",
            Self::ElapsedMs => "time, ms",
            Self::Rows => "rows",
            Self::CallsOnSmall => "calls, small",
            Self::CallsOnLarge => "calls, large",
            Self::ExaminedPerCallOnSmall => "examined/call, small",
            Self::ExaminedPerCallOnLarge => "examined/call, large",
        }
    }
}

pub type Figures = BTreeMap<Metric, f64>;

/// One line of a table.
#[derive(Serialize)]
pub struct Case {
    pub name: String,
    pub figures: Figures,
}

impl Case {
    pub fn new(name: impl Into<String>, parts: impl IntoIterator<Item = Figures>) -> Self {
        Self { name: name.into(), figures: parts.into_iter().flatten().collect() }
    }
}

/// The nearest-rank percentile of at least one value.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
}

pub fn p50_and_p99(times: impl IntoIterator<Item = Duration>, p50: Metric, p99: Metric) -> Figures {
    let times: Vec<f64> = times.into_iter().map(milliseconds).collect();
    [(p50, percentile(&times, 50)), (p99, percentile(&times, 99))].into()
}

pub fn medians(runs: &[Figures]) -> Figures {
    let median = |metric| {
        let values: Vec<f64> = runs.iter().filter_map(|run| run.get(metric).copied()).collect();
        (*metric, percentile(&values, 50))
    };
    runs.iter().flat_map(Figures::keys).map(median).collect()
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Shows about three significant digits, and all of a whole number's.
pub struct Rounded(pub f64);

impl fmt::Display for Rounded {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let decimals = match self.0 {
            value if value >= 100.0 || value.fract() == 0.0 => 0,
            10.0.. => 1,
            _ => 2,
        };
        write!(formatter, "{:.decimals$}", self.0)
    }
}

/// A column for each of the `shown` metrics that some case has.
pub fn table(cases: &[Case], shown: impl Fn(Metric) -> bool) -> Table {
    let all: Figures = cases.iter().flat_map(|case| case.figures.clone()).collect();
    let columns: Vec<Metric> = all.into_keys().filter(|metric| shown(*metric)).collect();
    let mut table = markdown([""].into_iter().chain(columns.iter().map(|metric| metric.heading())));
    for case in cases {
        let cell = |metric| case.figures.get(metric).map(|value| Rounded(*value).to_string()).unwrap_or_default();
        table.add_row([case.name.clone()].into_iter().chain(columns.iter().map(cell)).collect::<Vec<_>>());
    }
    table
}

pub fn markdown<'a>(headings: impl IntoIterator<Item = &'a str>) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(Vec::from_iter(headings));
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_value_at_the_nearest_rank() {
        let values: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(percentile(&values, 50), 100.0);
        assert_eq!(percentile(&values, 99), 198.0);
        assert_eq!(percentile(&[9.0, 1.0, 5.0], 50), 5.0);
        assert_eq!(percentile(&[7.0], 99), 7.0);
    }
}
