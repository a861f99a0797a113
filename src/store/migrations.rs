//! Creates the relay's own tables, and brings them up to date.

use std::sync::Arc;

use super::{
    Error, Pool, Result,
    schema::Schema,
    sql::{identifier, literal},
};

const HISTORY: &str = "outbox_relay_migrations";
const LOCK_WAIT_SECONDS: u32 = 300;

/// The steps that make one table, oldest first. A released step never changes.
pub struct Migrations {
    /// The table's name in the files.
    name: &'static str,
    /// Tells the table from an application's of the same name.
    telltale_column: &'static str,
    if_taken: &'static str,
    /// One statement each, and safe to repeat: MySQL cannot roll back DDL if the step is not recorded.
    steps: &'static [&'static str],
}

impl Migrations {
    pub const OUTBOX: Self = Self {
        name: "outbox",
        telltale_column: "pending_key",
        if_taken: "describe it in [outbox.columns], or set another outbox.table",
        steps: &[include_str!("../../migrations/outbox/0001_create.sql")],
    };

    pub const RECEIPTS: Self = Self {
        name: "outbox_receipts",
        telltale_column: "outbox_table",
        if_taken: "set another acks.table",
        steps: &[include_str!("../../migrations/receipts/0001_create.sql")],
    };
}

impl Pool {
    /// Applies the steps that `table` lacks, and returns their version numbers.
    pub async fn migrate(self: &Arc<Self>, migrations: &Migrations, table: &str) -> Result<Vec<usize>> {
        let explain = |error: Error| {
            error.explain(|error| format!("cannot migrate `{table}`: {error}; migrate needs CREATE, ALTER, INDEX, SELECT and INSERT on the database"))
        };
        self.apply(migrations, table).await.map_err(explain)
    }

    async fn apply(self: &Arc<Self>, migrations: &Migrations, table: &str) -> Result<Vec<usize>> {
        let mut session = self.session().await?.patient();
        let lock = format!("SELECT GET_LOCK(CONCAT('outbox-relay:migrate:', CRC32(DATABASE())), {LOCK_WAIT_SECONDS})");
        if !session.row(&lock).await?.flag() {
            return Err(Error::Unavailable("another `migrate` is still running".into()));
        }
        let create_history = format!(
            "CREATE TABLE IF NOT EXISTS {HISTORY} (table_name VARCHAR(64) NOT NULL, version INT NOT NULL, \
             applied_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (table_name, version))"
        );
        session.execute(&create_history).await?;
        let name = literal(table);
        let state = format!(
            "SELECT (SELECT MAX(version) FROM {HISTORY} WHERE table_name = {name}), \
             EXISTS (SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = {name})"
        );
        let mut state = session.row(&state).await?;
        // The history of a table that has since been dropped does not count.
        let current = state.number::<usize>().filter(|_| state.flag()).unwrap_or(0);
        if current > migrations.steps.len() {
            return Err(Error::Unfit(format!(
                "`{table}` is at version {current}, from a newer release; upgrade outbox-relay"
            )));
        }

        let mut applied = Vec::new();
        for (version, step) in (1..).zip(migrations.steps).skip(current) {
            let step =
                step.replacen(&format!("EXISTS {} ", migrations.name), &format!("EXISTS {} ", identifier(table)), 1);
            session.execute(&step).await?;
            if Schema::read(&mut session, table).await?.column("", migrations.telltale_column).is_err() {
                return Err(Error::Unfit(format!("`{table}` exists and is not the relay's; {}", migrations.if_taken)));
            }
            session
                .execute(&format!("INSERT IGNORE INTO {HISTORY} (table_name, version) VALUES ({name}, {version})"))
                .await?;
            applied.push(version);
        }
        session.execute("DO RELEASE_ALL_LOCKS()").await?;
        Ok(applied)
    }
}
