//! `outbox-relay list`.

use serde::Serialize;

use super::{
    Exit,
    filter::FilterArgs,
    open_table,
    output::{Format, Report, remark},
    row_view::RowView,
};
use crate::{config::Config, row::Status, store::Access};

#[derive(clap::Args)]
pub struct Args {
    /// Show at most this many rows
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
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
    let store = open_table(config, Access::Read).await?;
    let (filter, limit) = (args.filter.at(store.now())?, args.limit as usize);
    let rows = store.newest(args.filter.statuses_or(&Status::ALL), &filter, limit + 1).await?;
    args.format.print(&Listing(rows.iter().take(limit).map(|row| RowView::new(row, &store)).collect()))?;
    if rows.len() > limit {
        remark(&format!("more rows match than these {limit}; raise --limit, or narrow the filters"));
    }
    Ok(Exit::Done)
}
