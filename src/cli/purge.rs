//! `outbox-relay purge`.

use anyhow::Context;
use serde::Serialize;

use super::{
    Exit, open_table,
    output::{Format, Report, progress, remark},
};
use crate::{
    config::Config,
    retention::{self, Ending},
    row::Status,
    store::Access,
    words::rows,
};

#[derive(clap::Args)]
pub struct Args {
    /// Count the rows that are past retention, and delete none
    #[arg(long)]
    dry_run: bool,
    /// In place of retention.max_batches; 0 lifts the cap
    #[arg(long, value_name = "COUNT")]
    max_batches: Option<usize>,
    #[command(flatten)]
    format: Format,
}

#[derive(Default, Serialize)]
struct Purged {
    dry_run: bool,
    sent: u64,
    failed: u64,
    expired: u64,
    /// Whether the run left no row past retention. In a dry run, whether they all fit under the cap.
    complete: bool,
}

impl Purged {
    fn add(&mut self, status: Status, count: u64) {
        match status {
            Status::Sent => self.sent += count,
            Status::Failed => self.failed += count,
            Status::Expired => self.expired += count,
            Status::Pending => {}
        }
    }
}

impl Report for Purged {
    fn text(&self) -> String {
        let Self { sent, failed, expired, .. } = self;
        let counts = format!("{} ({sent} sent, {failed} failed, {expired} expired)", rows(sent + failed + expired));
        if self.dry_run {
            format!("past retention: {counts}; nothing was deleted")
        } else {
            format!("deleted {counts}")
        }
    }
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let mut retention = config.retention.clone().context(
        "the configuration has no [retention], so nothing is ever deleted; to keep sent rows for a week and \
         failed ones for a month, add:\n\n[retention]\nsent = \"7d\"\nfailed = \"30d\"",
    )?;
    retention.max_batches = args.max_batches.unwrap_or(retention.max_batches);
    let store = open_table(config, if args.dry_run { Access::Read } else { Access::Write }).await?;
    let mut purged = Purged { dry_run: args.dry_run, ..Purged::default() };
    let bar = progress(if args.dry_run { "counted" } else { "deleted" }, None);
    let mut record = |status, count: u64| {
        purged.add(status, count);
        bar.inc(count);
    };

    let ending = if args.dry_run {
        let mut batches = 0;
        for scan in retention::overdue(&store, &retention) {
            let count = store.count_all(&scan).await?;
            batches += (count as usize).div_ceil(retention.batch_size.get());
            record(scan.status, count);
        }
        if (1..batches).contains(&retention.max_batches) { Ending::Capped } else { Ending::Complete }
    } else {
        let result = retention::purge(&store, &retention, |status, count| record(status, count as u64)).await;
        result.with_context(|| format!("the purge stopped after {}", rows(bar.position())))?
    };
    bar.finish_and_clear();
    purged.complete = ending == Ending::Complete;
    args.format.print(&purged)?;

    match ending.warning() {
        None => return Ok(Exit::Done),
        Some(_) if args.dry_run => remark("one run deletes only some of them; --max-batches 0 lifts the cap"),
        Some(warning) => remark(&format!("warning: {warning}")),
    }
    Ok(if args.dry_run { Exit::Done } else { Exit::Incomplete })
}
