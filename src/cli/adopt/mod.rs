//! `outbox-relay adopt`: writes the configuration and the SQL for an application's outbox table, and can run that SQL.

mod files;
mod summary;

use std::{
    path::Path,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use self::files::Files;
use super::{
    Exit,
    output::{print_escaped, remark},
};
use crate::{
    store::{
        Access, Pool,
        adopt::{Adoption, Flags, Progress},
    },
    words::{rows, span},
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The outbox table, in the database of OUTBOX_RELAY_DATABASE__URL
    table: String,
    /// The column to send, or `none` for the whole row as JSON [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    payload: Option<String>,
    /// The condition that a row is still unsent, such as "published = 0". --apply needs it
    #[arg(long, value_name = "SQL")]
    pending: Option<String>,
    /// How a sent row is marked: assignments such as "published = 1", `delete` or `none` [default: guessed]
    #[arg(long, value_name = "VALUE")]
    on_sent: Option<String>,
    /// The column whose rows must go in order, or `none` [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    key: Option<String>,
    /// The column with the event's type, or `none` [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    kind: Option<String>,
    /// Change the table. Stop its old sender first
    #[arg(long)]
    apply: bool,
}

pub async fn run(config_path: &Path, args: Args) -> anyhow::Result<Exit> {
    let Args { table, payload, pending, on_sent, key, kind, apply } = args;
    let has_new_condition = pending.is_some();
    let files = Files::open(config_path, &table, Flags { payload, kind, key, pending, on_sent })?;
    let pool = Pool::configure(&files.config, if apply { Access::Write } else { Access::Read })?;
    let adoption = Adoption::inspect(pool, &table, &files.flags).await?;
    print_escaped(&summary::findings(&adoption, &table, &files.flags))?;
    print_escaped(&files.save(&adoption)?)?;

    // An empty table has no history that could be sent again.
    let may_apply = files.flags.pending.is_some() || adoption.counts.rows == 0 || adoption.was_finished();
    if apply && may_apply {
        print_escaped(&format!("\n{}", summary::STOP_THE_OLD_SENDER))?;
        apply_with_progress(&adoption, has_new_condition || !adoption.was_finished()).await?;
    }
    print_escaped(&summary::next_steps(&adoption, &table, &files, apply && may_apply))?;
    if apply && !may_apply {
        remark("\nerror: the table was not changed, because which rows are unsent is only a guess; give --pending");
        return Ok(Exit::Incomplete);
    }
    Ok(Exit::Done)
}

async fn apply_with_progress(adoption: &Adoption, marks_unsent: bool) -> anyhow::Result<()> {
    let (progress, started) = (Progress::default(), Instant::now());
    let report = async {
        loop {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let share = match progress.rows_read.load(Relaxed) {
                0 => String::new(),
                read => format!(": {} %", (read * 100 / adoption.counts.rows.max(1)).min(99)),
            };
            remark(&format!("[{}] {}{share}", span(started.elapsed()), progress.step.lock()));
        }
    };
    tokio::select! {
        applied = adoption.apply(marks_unsent, &progress) => applied?,
        () = report => {}
    }
    print_escaped(&format!("The table is adopted. Marked as unsent: {}.", rows(progress.rows_marked.load(Relaxed))))
}
