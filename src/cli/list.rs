//! `outbox-relay list`.

use anyhow::Context;
use serde::Serialize;

use super::{
    Exit,
    filter::{FilterArgs, SearchLimit, describe_cutoff},
    output::{Format, Report, remark},
    row_view::RowView,
};
use crate::{
    acks::Sample,
    config::Config,
    row::{Row, Status, between},
    store::{Access, Filter, Store},
};

/// How many sent rows `--unconfirmed` looks through: each number in turn, until it has found enough.
const SEARCHES: [usize; 3] = [1000, 10_000, 100_000];

#[derive(clap::Args)]
pub struct Args {
    /// Show at most this many rows
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
    /// Only rows that were sent through FCM, and that no device has confirmed
    #[arg(long, conflicts_with = "status")]
    unconfirmed: bool,
    #[command(flatten)]
    search_limit: SearchLimit,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Serialize)]
struct Listing(Vec<RowView>);

impl Report for Listing {
    fn text(&self) -> String {
        if self.0.is_empty() { "no row matches".to_owned() } else { RowView::table(&self.0) }
    }
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let store = args.filter.open(config, Access::Read).await?;
    let (filter, limit) = (args.filter.resolve(&args.search_limit, config, &store)?, args.limit as usize);
    let (rows, shortfall) = if args.unconfirmed {
        unconfirmed(&store, config, &filter, limit + 1).await?
    } else {
        let found = store.newest(args.filter.statuses_or(&Status::ALL), &filter, limit + 1).await?;
        (found.rows, found.cutoff.map(|cutoff| describe_cutoff(&cutoff, &store)))
    };
    args.format.print(&Listing(rows.iter().take(limit).map(|row| RowView::new(row, &store)).collect()))?;
    if rows.len() > limit {
        remark(&format!("more rows match than these {limit}; raise --limit, or narrow the filters"));
    }
    let Some(shortfall) = shortfall else { return Ok(Exit::Done) };
    remark(&shortfall);
    Ok(Exit::Incomplete)
}

/// Also says how to go on, if the search stopped with fewer than `wanted` before the last sent row.
async fn unconfirmed(
    store: &Store,
    config: &Config,
    filter: &Filter,
    wanted: usize,
) -> anyhow::Result<(Vec<Row>, Option<String>)> {
    let acks = config
        .acks
        .as_ref()
        .context("the configuration has no [acks], so no row is ever confirmed; add that section")?;
    let (mut rows, mut shortfall) = (Vec::new(), None);
    for size in SEARCHES {
        let Sample { pushes, stopped_at } = Sample::read(store, config, acks, filter, size).await?;
        rows = pushes.into_iter().filter(|push| push.to_device.is_none()).map(|push| push.row).collect();
        shortfall = stopped_at.filter(|_| rows.len() < wanted).map(|created_at| {
            let age = between(created_at, store.now()).as_secs();
            format!("only the newest {size} sent rows were searched; for the rest, add --until {age}s")
        });
        if shortfall.is_none() {
            break;
        }
    }
    Ok((rows, shortfall))
}
