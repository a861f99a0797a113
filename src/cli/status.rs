//! `outbox-relay status`.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use serde::Serialize;

use super::{
    Exit, open_table,
    output::{Format, Report, table},
};
use crate::{
    acks::Sample,
    config::{Config, Span},
    row::{Cause, Status},
    store::{Access, COUNT_LIMIT, Filter, Found, Store},
    words::span,
};

/// Causes are tallied over at most this many rows of each status.
const SAMPLE: usize = 1000;
/// Acknowledgements are looked up for at most this many sent rows.
const ACKS_SAMPLE: usize = 10_000;

#[derive(clap::Args)]
pub struct Args {
    /// How far back to look for the causes of failures, and for acknowledgements
    #[arg(long, value_name = "AGE", default_value = "24h")]
    newer_than: Span,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Summary {
    table: String,
    pending: u64,
    oldest_pending_age_seconds: u64,
    slow_lane: u64,
    held: u64,
    scheduled: u64,
    sent: u64,
    failed: u64,
    expired: u64,
    /// The statuses whose counts stopped at the limit.
    capped: Vec<&'static str>,
    causes_window_seconds: u64,
    causes: Vec<Tally>,
    /// The statuses that had more rows in the window than were tallied.
    causes_capped: Vec<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    acks: Option<Acknowledged>,
}

/// Of the rows in the window that were sent through FCM.
#[derive(Serialize)]
struct Acknowledged {
    sent: usize,
    confirmed: usize,
    confirmed_share: Option<f64>,
    to_device_p50_seconds: Option<f64>,
    to_device_p99_seconds: Option<f64>,
    /// Whether the window has more sent rows than were looked up.
    capped: bool,
}

#[derive(Serialize)]
struct Tally {
    status: &'static str,
    cause: &'static str,
    rows: u64,
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let store = open_table(config, Access::Read).await?;
    let backlog = store.backlog(&[]).await?;
    let mut capped = Vec::new();
    let mut count = async |status: Status| {
        let count = store.count(status).await?;
        capped.extend((count == COUNT_LIMIT).then_some(status.label()));
        anyhow::Ok(count)
    };
    let (sent, failed, expired) =
        (count(Status::Sent).await?, count(Status::Failed).await?, count(Status::Expired).await?);
    let (causes, causes_capped) = tally_causes(&store, *args.newer_than).await?;
    args.format.print(&Summary {
        table: config.outbox.table.clone(),
        pending: backlog.pending,
        oldest_pending_age_seconds: backlog.oldest_age.as_secs(),
        slow_lane: backlog.slow_lane,
        held: backlog.held,
        scheduled: backlog.scheduled,
        sent,
        failed,
        expired,
        capped,
        causes_window_seconds: args.newer_than.as_secs(),
        causes,
        causes_capped,
        acks: tally_acks(&store, config, *args.newer_than).await?,
    })?;
    Ok(Exit::Done)
}

async fn tally_causes(store: &Store, window: Duration) -> anyhow::Result<(Vec<Tally>, Vec<&'static str>)> {
    let recent = Filter { since: Some(store.now() - window), ..Filter::default() };
    let (mut tallies, mut capped) = (Vec::new(), Vec::new());
    for status in [Status::Pending, Status::Failed, Status::Expired] {
        let Found { rows, cutoff } = store.newest(&[status], &recent, SAMPLE + 1).await?;
        capped.extend((rows.len() > SAMPLE || cutoff.is_some()).then_some(status.label()));
        let mut counts = BTreeMap::new();
        for row in rows.iter().take(SAMPLE).filter(|row| status != Status::Pending || row.last_error.is_some()) {
            *counts.entry(row.cause().map_or("OTHER", Cause::code)).or_default() += 1;
        }
        tallies.extend(counts.into_iter().map(|(cause, rows)| Tally { status: status.label(), cause, rows }));
    }
    tallies.sort_by_key(|tally| Reverse(tally.rows));
    Ok((tallies, capped))
}

async fn tally_acks(store: &Store, config: &Config, window: Duration) -> anyhow::Result<Option<Acknowledged>> {
    let Some(acks) = &config.acks else { return Ok(None) };
    // As a filter, the window would make MySQL read all of a table that has no index on `created_at`.
    let sample = Sample::read(store, config, acks, &Filter::default(), ACKS_SAMPLE).await?;
    let since = store.now() - window;
    let recent: Vec<_> = sample.pushes.iter().filter(|push| push.row.start() >= since).collect();
    let mut times: Vec<_> = recent.iter().filter_map(|push| push.to_device).collect();
    times.sort();
    let percentile = |percent: usize| {
        let rank = (times.len() * percent).div_ceil(100);
        Some(times[rank.checked_sub(1)?].as_secs_f64())
    };
    Ok(Some(Acknowledged {
        sent: recent.len(),
        confirmed: times.len(),
        confirmed_share: (!recent.is_empty()).then(|| times.len() as f64 / recent.len() as f64),
        to_device_p50_seconds: percentile(50),
        to_device_p99_seconds: percentile(99),
        capped: sample.stopped_at.is_some_and(|created_at| created_at >= since),
    }))
}

impl Acknowledged {
    fn text(&self) -> String {
        // Rounded down, so that 100 % means every one.
        let share = (self.confirmed * 1000).checked_div(self.sent);
        let share = share.map(|tenths| format!(" ({}.{} %)", tenths / 10, tenths % 10)).unwrap_or_default();
        let times = self.to_device_p50_seconds.zip(self.to_device_p99_seconds);
        let times = times.map_or("-".to_owned(), |(p50, p99)| format!("median {p50:.3} s, 99th percentile {p99:.3} s"));
        let mut text = table([
            ["confirmed".to_owned(), format!("{} of {}{share}", self.confirmed, self.sent)],
            ["to the device".to_owned(), times],
        ]);
        if self.capped {
            text += &format!("\nOnly the newest {ACKS_SAMPLE} sent rows were looked up.");
        }
        text
    }
}

impl Report for Summary {
    fn text(&self) -> String {
        let line = |name: &str, count: u64| {
            let note = if self.capped.contains(&name) { " or more (counting stops there)" } else { "" };
            [name.to_owned(), format!("{count}{note}")]
        };
        let oldest = span(Duration::from_secs(self.oldest_pending_age_seconds));
        let mut text = table([
            ["table".to_owned(), self.table.clone()],
            line("pending", self.pending),
            ["  oldest".to_owned(), if self.pending == 0 { "-".to_owned() } else { oldest }],
            line("  slow lane", self.slow_lane),
            line("  held", self.held),
            line("scheduled", self.scheduled),
            line("sent", self.sent),
            line("failed", self.failed),
            line("expired", self.expired),
        ]);
        let window = span(Duration::from_secs(self.causes_window_seconds));
        if let Some(acks) = &self.acks {
            text += &format!("\n\nPushes newer than {window}:\n{}", acks.text());
        }
        if !self.causes.is_empty() {
            let lines =
                self.causes.iter().map(|tally| [tally.cause.into(), tally.status.into(), tally.rows.to_string()]);
            let causes = table([["CAUSE", "STATUS", "ROWS"].map(String::from)].into_iter().chain(lines));
            text += &format!("\n\nRows newer than {window}, by cause:\n{causes}");
            if !self.causes_capped.is_empty() {
                text += &format!("\nOnly the newest {SAMPLE} rows were tallied of: {}.", self.causes_capped.join(", "));
            }
        }
        text
    }
}
