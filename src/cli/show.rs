//! `outbox-relay show`.

use super::{
    Exit, find_row, open_table,
    output::{Format, Report, table},
    row_view::RowView,
};
use crate::{config::Config, store::Access};

#[derive(clap::Args)]
pub struct Args {
    /// The row's id
    #[arg(allow_negative_numbers = true)]
    id: String,
    #[command(flatten)]
    format: Format,
}

impl Report for RowView {
    fn text(&self) -> String {
        table(self.fields())
    }
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let store = open_table(config, Access::Read).await?;
    let Some(row) = find_row(&store, &args.id).await? else { return Ok(Exit::NoSuchRow) };
    args.format.print(&RowView::new(&row, &store))?;
    Ok(Exit::Done)
}
