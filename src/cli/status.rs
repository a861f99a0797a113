//! `outbox-relay status`.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use serde::Serialize;

use super::{
    Exit, open_table,
    output::{Format, Report, span, table},
};
use crate::{
    config::{Config, Span},
    row::{Cause, Status},
    store::{Access, COUNT_LIMIT, Filter, Store},
};

/// Causes are tallied over at most this many rows of each status.
const SAMPLE: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// How far back to look for the causes of failures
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
}

#[derive(Serialize)]
struct Tally {
    status: &'static str,
    cause: &'static str,
    rows: u64,
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let store = open_table(config, Access::Read).await?;
    let backlog = store.backlog().await?;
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
    })?;
    Ok(Exit::Done)
}

async fn tally_causes(store: &Store, window: Duration) -> anyhow::Result<(Vec<Tally>, Vec<&'static str>)> {
    let recent = Filter { since: Some(store.now() - window), ..Filter::default() };
    let (mut tallies, mut capped) = (Vec::new(), Vec::new());
    for status in [Status::Pending, Status::Failed, Status::Expired] {
        let rows = store.newest(&[status], &recent, SAMPLE + 1).await?;
        capped.extend((rows.len() > SAMPLE).then_some(status.label()));
        let mut counts = BTreeMap::new();
        for row in rows.iter().take(SAMPLE).filter(|row| status != Status::Pending || row.last_error.is_some()) {
            *counts.entry(row.cause().map_or("OTHER", Cause::code)).or_default() += 1;
        }
        tallies.extend(counts.into_iter().map(|(cause, rows)| Tally { status: status.label(), cause, rows }));
    }
    tallies.sort_by_key(|tally| Reverse(tally.rows));
    Ok((tallies, capped))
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
        if !self.causes.is_empty() {
            let window = span(Duration::from_secs(self.causes_window_seconds));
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
