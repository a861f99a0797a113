//! `outbox-relay migrate`.

use crate::{
    config::Config,
    store::{Access, Migrations, Pool},
};

pub async fn run(config: &Config) -> anyhow::Result<()> {
    let pool = Pool::configure(config, Access::Write)?;
    let table = &config.outbox.table;
    if !config.outbox.is_own_table() {
        println!("{table}: the application's table, left as it is");
        return Ok(());
    }
    match pool.migrate(&Migrations::OUTBOX, table).await?.last() {
        Some(version) => println!("{table}: migrated to version {version}"),
        None => println!("{table}: up to date"),
    }
    Ok(())
}
