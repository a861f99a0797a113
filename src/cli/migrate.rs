//! `outbox-relay migrate`.

use crate::{
    config::Config,
    store::{Access, Migrations, Pool},
};

pub async fn run(config: &Config) -> anyhow::Result<()> {
    let pool = Pool::configure(config, Access::Write)?;
    let migrate = async |migrations, table: &str| {
        match pool.migrate(migrations, table).await?.last() {
            Some(version) => println!("{table}: migrated to version {version}"),
            None => println!("{table}: up to date"),
        }
        anyhow::Ok(())
    };
    if config.outbox.is_own_table() {
        migrate(&Migrations::OUTBOX, &config.outbox.table).await?;
    } else {
        println!("{}: the application's table, left as it is", config.outbox.table);
    }
    if let Some(acks) = &config.acks {
        migrate(&Migrations::RECEIPTS, &acks.table).await?;
    }
    Ok(())
}
