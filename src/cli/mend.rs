//! `outbox-relay replay` and `outbox-relay cancel`.

use std::{io, time::Duration};

use anyhow::Context;
use indicatif::ProgressBar;
use serde::Serialize;

use super::{
    Exit,
    filter::FilterArgs,
    find_row, open_table,
    output::{Format, Report, progress, remark, rows},
    row_view::{RowView, status_name},
};
use crate::{
    config::Config,
    row::{Row, RowId, Status},
    store::{Access, Filter, Store, mend::Mend},
};

const BATCH: usize = 500;
const SAMPLE: usize = 10;
/// Before each further try of the rows that were locked or in flight.
const WAITS_IN_MILLISECONDS: [u64; 6] = [50, 100, 200, 400, 800, 1600];

#[derive(clap::Args)]
pub struct Args {
    /// One row's id. Without it, the filters choose the rows
    #[arg(allow_negative_numbers = true, required_unless_present = "filters", conflicts_with = "filters")]
    id: Option<String>,
    /// Count the rows and show the first of them, but change none
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Take at most this many rows, the oldest of each status first
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    limit: u32,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filter: FilterArgs,
}

/// The rows are chosen once. So only those that were counted change, and one that fails again is not met again.
struct Choice<'a> {
    mend: Mend,
    statuses: &'a [Status],
    filter: Filter,
    ids: Vec<RowId>,
    more_match: bool,
}

#[derive(Default, Serialize)]
struct Tally {
    #[serde(skip)]
    participle: &'static str,
    dry_run: bool,
    matched: u64,
    changed: u64,
    in_flight: u64,
    locked: u64,
    /// Sent, changed or deleted by someone else meanwhile.
    no_longer_matching: u64,
    /// Whether `--limit` left rows out.
    more_match: bool,
    /// The first rows, as they were.
    sample: Vec<RowView>,
}

fn verb_and_participle(mend: Mend) -> (&'static str, &'static str) {
    match mend {
        Mend::Replay => ("replay", "replayed"),
        Mend::Cancel => ("cancel", "cancelled"),
    }
}

pub async fn run(config: &Config, mend: Mend, args: Args) -> anyhow::Result<Exit> {
    let (verb, participle) = verb_and_participle(mend);
    let allowed = mend.statuses().iter().map(|status| status.label()).collect::<Vec<_>>().join(" or ");
    let statuses = args.filter.statuses_or(mend.statuses());
    if statuses.iter().any(|status| !mend.statuses().contains(status)) {
        remark(&format!("error: only {allowed} rows can be {participle}; change --status, or leave it out"));
        return Ok(Exit::Usage);
    }
    let store = open_table(config, if args.dry_run { Access::Read } else { Access::Write }).await?;
    let mut choice = Choice { mend, statuses, filter: args.filter.at(store.now())?, ids: vec![], more_match: false };
    if let Some(id) = &args.id {
        let Some(row) = find_row(&store, id).await? else { return Ok(Exit::NoSuchRow) };
        if !row.status.is_some_and(|status| statuses.contains(&status)) {
            let (id, status) = (row.id.printable(), status_name(&row));
            remark(&format!("row {id} is {status}, and only {allowed} rows can be {participle}"));
            return Ok(Exit::Incomplete);
        }
        choice.ids.push(row.id);
    } else {
        choice.gather(&store, args.limit as usize).await?;
    }

    let mut tally = Tally {
        participle,
        dry_run: args.dry_run,
        matched: choice.ids.len() as u64,
        more_match: choice.more_match,
        ..Tally::default()
    };
    for id in choice.ids.iter().take(SAMPLE) {
        tally.sample.extend(store.find(id).await?.map(|row| RowView::new(&row, &store)));
    }
    if !args.dry_run && tally.matched > 0 {
        if args.id.is_none() && !args.yes && !is_confirmed(verb, &tally)? {
            remark("nothing was changed; answer y, or pass --yes in a script");
            return Ok(Exit::Incomplete);
        }
        let result = choice.apply(&store, &mut tally).await;
        result.with_context(|| format!("the {verb} stopped after {}", rows(tally.changed)))?;
    }
    args.format.print(&tally)?;
    let is_left = tally.in_flight + tally.locked > 0 || tally.more_match || (args.id.is_some() && tally.changed == 0);
    Ok(if is_left && !args.dry_run { Exit::Incomplete } else { Exit::Done })
}

fn is_confirmed(verb: &str, tally: &Tally) -> anyhow::Result<bool> {
    remark(&format!("{}{verb} {}? [y/N]", tally.sample_text(), rows(tally.matched)));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer; pass --yes")?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

impl Choice<'_> {
    async fn gather(&mut self, store: &Store, limit: usize) -> anyhow::Result<()> {
        let bar = progress("found", None);
        for status in self.mend.statuses().iter().filter(|status| self.statuses.contains(status)) {
            self.ids.extend(store.oldest(*status, &self.filter, limit + 1 - self.ids.len()).await?);
            bar.set_position(self.ids.len() as u64);
        }
        self.more_match = self.ids.len() > limit;
        self.ids.truncate(limit);
        Ok(())
    }

    async fn apply(&mut self, store: &Store, tally: &mut Tally) -> anyhow::Result<()> {
        let bar = progress(tally.participle, Some(self.ids.len()));
        self.pass(store, tally, &bar).await?;
        for wait in WAITS_IN_MILLISECONDS {
            if !self.ids.is_empty() {
                tokio::time::sleep(Duration::from_millis(wait)).await;
                self.pass(store, tally, &bar).await?;
            }
        }
        tally.no_longer_matching = tally.matched - tally.changed - tally.in_flight - tally.locked;
        Ok(())
    }

    /// Keeps the ids that it had to skip.
    async fn pass(&mut self, store: &Store, tally: &mut Tally, bar: &ProgressBar) -> anyhow::Result<()> {
        (tally.in_flight, tally.locked) = (0, 0);
        for batch in std::mem::take(&mut self.ids).chunks(BATCH) {
            let log = |rows: &[Row]| bar.suspend(|| rows.iter().for_each(|row| log_overwritten(row, tally.participle)));
            let mended = store.mend(self.mend, batch, self.statuses, &self.filter, log).await?;
            bar.inc((batch.len() - mended.in_flight.len() - mended.locked.len()) as u64);
            tally.changed += mended.overwritten.len() as u64;
            tally.in_flight += mended.in_flight.len() as u64;
            tally.locked += mended.locked.len() as u64;
            self.ids.extend(mended.in_flight.into_iter().chain(mended.locked));
        }
        Ok(())
    }
}

fn log_overwritten(row: &Row, participle: &str) {
    tracing::info!(
        row = %row.id.printable(),
        status = status_name(row),
        retry_count = row.retry_count,
        last_error = row.last_error.as_deref(),
        next_retry_at = row.next_retry_at.map(tracing::field::debug),
        created_at = ?row.created_at,
        updated_at = row.updated_at.map(tracing::field::debug),
        deliver_at = row.deliver_at.map(tracing::field::debug),
        expires_at = row.expires_at.map(tracing::field::debug),
        "{participle} a row that had"
    );
}

impl Tally {
    fn sample_text(&self) -> String {
        let more = self.matched - self.sample.len() as u64;
        let rest = if more > 0 { format!("and {more} more\n") } else { String::new() };
        format!("{}\n{rest}\n", RowView::table(&self.sample))
    }
}

impl Report for Tally {
    fn text(&self) -> String {
        let Self { participle, .. } = self;
        let mut text = match (self.matched, self.dry_run) {
            (0, _) => "no row matches".to_owned(),
            (count, true) => {
                format!("{}{} would be {participle}; nothing was changed", self.sample_text(), rows(count))
            }
            (_, false) => format!("{participle} {}", rows(self.changed)),
        };
        for (count, why) in [
            (self.in_flight, "in flight; run this again once the try has ended"),
            (self.locked, "locked by another transaction; run this again once that has ended"),
            (self.no_longer_matching, "sent, changed or deleted meanwhile"),
        ] {
            if count > 0 {
                text += &format!("\nleft {}: {why}", rows(count));
            }
        }
        if self.more_match {
            text += "\nmore rows match than --limit takes";
        }
        text
    }
}
