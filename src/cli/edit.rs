//! `outbox-relay replay` and `outbox-relay cancel`.

use std::{io, time::Duration};

use anyhow::Context;
use indicatif::ProgressBar;
use serde::Serialize;

use super::{
    Exit,
    filter::{FilterArgs, SearchLimit, describe_cutoff},
    find_row, open_for_loading,
    output::{Format, Report, progress, remark},
    row_view::{RowView, status_name},
};
use crate::{
    config::Config,
    row::{Row, RowId, Status, without_reason},
    store::{Access, Filter, Store, edit::RowEdit},
    words::rows,
};

const BATCH: usize = 500;
const SAMPLE: usize = 10;
/// Before each further try of the rows that were locked or in flight.
const WAITS_IN_MILLISECONDS: [u64; 6] = [50, 100, 200, 400, 800, 1600];

#[derive(clap::Args)]
pub struct Args {
    /// The rows' ids. Without any, the filters choose the rows
    #[arg(value_name = "ID", allow_negative_numbers = true, required_unless_present = "filters")]
    #[arg(conflicts_with_all = ["cause", "matches", "since", "until", "ended_since", "destination"])]
    ids: Vec<String>,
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
    search_limit: SearchLimit,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filter: FilterArgs,
}

/// The rows are chosen once. So only those that were counted change, and one that fails again is not met again.
struct Choice<'a> {
    edit: RowEdit,
    statuses: &'a [Status],
    filter: Filter,
    ids: Vec<RowId>,
    more_match: bool,
    is_cut_short: bool,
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
    /// Whether `--max-rows-read` ended the search.
    cut_short: bool,
    /// The first rows, as they were.
    sample: Vec<RowView>,
}

fn verb_and_participle(edit: RowEdit) -> (&'static str, &'static str) {
    match edit {
        RowEdit::Replay => ("replay", "replayed"),
        RowEdit::Cancel => ("cancel", "cancelled"),
    }
}

pub async fn run(config: &Config, edit: RowEdit, args: Args) -> anyhow::Result<Exit> {
    let (verb, participle) = verb_and_participle(edit);
    let statuses = args.filter.statuses_or(edit.statuses());
    if statuses.iter().any(|status| !edit.allowed_statuses().contains(status)) {
        let allowed = any_of(edit.allowed_statuses());
        remark(&format!("error: only {allowed} rows can be {participle}; change --status, or leave it out"));
        return Ok(Exit::Usage);
    }
    let access = if args.dry_run { Access::Read } else { Access::Write };
    let mut store = args.filter.open(config, access).await?;
    if edit == RowEdit::Replay && store.replay_needs_kinds() {
        store = open_for_loading(config, access).await?;
    }
    let filter = args.filter.resolve(&args.search_limit, config, &store)?;
    let mut choice = Choice { edit, statuses, filter, ids: vec![], more_match: false, is_cut_short: false };
    if args.ids.is_empty() {
        choice.gather(&store, args.limit as usize).await?;
    } else if let Some(refusal) = choice.take_named(&store, &args.ids).await? {
        return Ok(refusal);
    }

    let mut tally = Tally {
        participle,
        dry_run: args.dry_run,
        matched: choice.ids.len() as u64,
        more_match: choice.more_match,
        cut_short: choice.is_cut_short,
        ..Tally::default()
    };
    for id in choice.ids.iter().take(SAMPLE) {
        tally.sample.extend(store.find(id).await?.map(|row| RowView::new(&row, &store)));
    }
    if !args.dry_run && tally.matched > 0 {
        if args.ids.is_empty() && !args.yes && !is_confirmed(verb, &tally)? {
            remark("nothing was changed; answer y, or pass --yes in a script");
            return Ok(Exit::Incomplete);
        }
        let result = choice.apply(&store, &mut tally).await;
        result.with_context(|| format!("the {verb} stopped after {}", rows(tally.changed)))?;
    }
    args.format.print(&tally)?;
    let is_named_row_left = !args.ids.is_empty() && tally.changed < tally.matched;
    let is_left = tally.in_flight + tally.locked > 0 || tally.more_match || is_named_row_left;
    Ok(if tally.cut_short || (is_left && !args.dry_run) { Exit::Incomplete } else { Exit::Done })
}

fn any_of(statuses: &[Status]) -> String {
    statuses.iter().map(|status| status.label()).collect::<Vec<_>>().join(" or ")
}

fn is_confirmed(verb: &str, tally: &Tally) -> anyhow::Result<bool> {
    remark(&format!("{}{verb} {}? [y/N]", tally.sample_text(), rows(tally.matched)));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer; pass --yes")?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

impl Choice<'_> {
    /// Takes all of these rows or none. Returns the exit code for none.
    async fn take_named(&mut self, store: &Store, ids: &[String]) -> anyhow::Result<Option<Exit>> {
        let (verb, _) = verb_and_participle(self.edit);
        for id in ids {
            let Some(row) = find_row(store, id).await? else { return Ok(Some(Exit::NoSuchRow)) };
            if !row.status.is_some_and(|status| self.statuses.contains(&status)) {
                let (id, status, wanted) = (row.id.printable(), status_name(&row), any_of(self.statuses));
                let is_allowed = row.status.is_some_and(|status| self.edit.allowed_statuses().contains(&status));
                let fix =
                    if is_allowed { format!("; to {verb} it too, add {status} to --status") } else { String::new() };
                remark(&format!("row {id} is {status} and not {wanted}, so nothing was changed{fix}"));
                return Ok(Some(Exit::Incomplete));
            }
            self.ids.push(row.id);
        }
        self.ids.sort_unstable();
        self.ids.dedup();
        Ok(None)
    }

    async fn gather(&mut self, store: &Store, limit: usize) -> anyhow::Result<()> {
        let bar = progress("found", None);
        for status in self.edit.allowed_statuses().iter().filter(|status| self.statuses.contains(status)) {
            let found = store.oldest(*status, &self.filter, limit + 1 - self.ids.len()).await?;
            self.ids.extend(found.rows);
            bar.set_position(self.ids.len() as u64);
            if let Some(cutoff) = found.cutoff {
                bar.suspend(|| remark(&describe_cutoff(&cutoff, store)));
                self.is_cut_short = true;
            }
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
            let edited = store.edit(self.edit, batch, self.statuses, &self.filter, log).await?;
            bar.inc((batch.len() - edited.in_flight.len() - edited.locked.len()) as u64);
            tally.changed += edited.overwritten.len() as u64;
            tally.in_flight += edited.in_flight.len() as u64;
            tally.locked += edited.locked.len() as u64;
            self.ids.extend(edited.in_flight.into_iter().chain(edited.locked));
        }
        Ok(())
    }
}

fn log_overwritten(row: &Row, participle: &str) {
    tracing::info!(
        row = %row.id.printable(),
        status = status_name(row),
        retry_count = row.retry_count,
        last_error = row.last_error.as_deref().map(without_reason),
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
