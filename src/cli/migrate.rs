//! `outbox-relay migrate`.

use super::output::print;
use crate::{
    config::Config,
    store::{Access, Migrations, Pool},
};

pub async fn run(config: &Config) -> anyhow::Result<()> {
    let pool = Pool::configure(config, Access::Write)?;
    let migrate = async |migrations, table: &str| match pool.migrate(migrations, table).await?.last() {
        Some(version) => print(&format!("{table}: migrated to version {version}")),
        None => print(&format!("{table}: up to date")),
    };
    if config.outbox.is_own_table() {
        migrate(&Migrations::OUTBOX, &config.outbox.table).await?;
    } else {
        print(&format!("{}: the application's table, left as it is", config.outbox.table))?;
    }
    if let Some(acks) = &config.acks {
        migrate(&Migrations::RECEIPTS, &acks.table).await?;
    }
    if let Some(history) = &config.history {
        migrate(&Migrations::HISTORY, &history.table).await?;
    }
    Ok(())
}
