//! Creates the relay's own tables, and brings them up to date.

use std::{sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};

use crate::{
    problem::problem,
    store::{
        Error, Pool, Result,
        connection::pool::Session,
        sql::{identifier, literal},
        table::schema::Schema,
    },
};

const APPLIED: &str = "outbox_relay_migrations";
/// An ALTER waits for the table's open transactions, and meanwhile every writer waits for the ALTER.
pub(in crate::store) const BRIEF_LOCK_WAIT: &str = "SET lock_wait_timeout = 1";
const LOCK_WAIT_SECONDS: u32 = 300;

/// The steps that make one table, oldest first. A released step never changes.
pub struct Migrations {
    /// The table's name in the files.
    name: &'static str,
    if_taken: &'static str,
    steps: &'static [Step],
}

struct Step {
    /// One statement.
    sql: &'static str,
    /// A column that it makes. MySQL cannot roll DDL back, so this tells a step that ran and was not recorded. The first
    /// step's also tells the table from an application's of the same name.
    column: &'static str,
}

impl Migrations {
    pub const OUTBOX: Self = Self {
        name: "outbox",
        if_taken: "run `outbox-relay adopt` for it, or set another outbox.table",
        steps: &[
            Step { sql: include_str!("../../../migrations/outbox/0001_create.sql"), column: "pending_key" },
            Step { sql: include_str!("../../../migrations/outbox/0002_add_headers.sql"), column: "headers" },
        ],
    };

    pub const RECEIPTS: Self = Self {
        name: "outbox_receipts",
        if_taken: "set another acks.table",
        steps: &[Step { sql: include_str!("../../../migrations/receipts/0001_create.sql"), column: "confirmed_at" }],
    };

    pub const HISTORY: Self = Self {
        name: "outbox_history",
        if_taken: "set another history.table",
        steps: &[Step { sql: include_str!("../../../migrations/history/0001_create.sql"), column: "failed_at" }],
    };
}

impl Pool {
    /// Applies the steps that `table` lacks, and returns their version numbers.
    pub async fn migrate(self: &Arc<Self>, migrations: &Migrations, table: &str) -> Result<Vec<usize>> {
        let explain = |error: Error| {
            error.explain(
                format!("cannot migrate `{table}`"),
                "migrate needs CREATE, ALTER, INDEX, SELECT and INSERT on the database",
            )
        };
        retry_while_locked(table, || self.apply(migrations, table)).await.map_err(explain)
    }

    async fn apply(self: &Arc<Self>, migrations: &Migrations, table: &str) -> Result<Vec<usize>> {
        let mut session = self.session().await?.with_long_timeout();
        let lock = format!("SELECT GET_LOCK(CONCAT('outbox-relay:migrate:', CRC32(DATABASE())), {LOCK_WAIT_SECONDS})");
        if !session.row(&lock).await?.flag() {
            return Err(Error::Unavailable("another `migrate` is still running".into()));
        }
        let create_applied = format!(
            "CREATE TABLE IF NOT EXISTS {APPLIED} (table_name VARCHAR(64) NOT NULL, version INT NOT NULL, \
             applied_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (table_name, version))"
        );
        session.execute(&create_applied).await?;
        let name = literal(table);
        let state = format!(
            "SELECT (SELECT MAX(version) FROM {APPLIED} WHERE table_name = {name}), \
             EXISTS (SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = {name})"
        );
        let mut state = session.row(&state).await?;
        // The record of a table that has since been dropped does not count.
        let current = state.number::<usize>().filter(|_| state.flag()).unwrap_or(0);
        if current > migrations.steps.len() {
            return Err(Error::from(
                problem!("`{table}` is at version {current}, from a newer release"; "upgrade outbox-relay"),
            ));
        }

        let has = async |session: &mut Session, step: &Step| {
            Ok::<_, Error>(Schema::read(session, table).await?.find(step.column).is_some())
        };
        let mut applied = Vec::new();
        for (version, step) in (1..).zip(migrations.steps).skip(current) {
            if version == 1 || !has(&mut session, step).await? {
                let rename = |sql: String, word| {
                    sql.replacen(&format!("{word} {} ", migrations.name), &format!("{word} {} ", identifier(table)), 1)
                };
                let sql = ["EXISTS", "ALTER TABLE"].into_iter().fold(step.sql.to_owned(), rename);
                session.execute(&format!("{BRIEF_LOCK_WAIT}; {sql}")).await?;
            }
            if !has(&mut session, &migrations.steps[0]).await? {
                return Err(Error::from(
                    problem!("`{table}` exists and is not the relay's"; "{}", migrations.if_taken),
                ));
            }
            session
                .execute(&format!("INSERT IGNORE INTO {APPLIED} (table_name, version) VALUES ({name}, {version})"))
                .await?;
            applied.push(version);
        }
        session.execute("DO RELEASE_ALL_LOCKS()").await?;
        Ok(applied)
    }
}

/// Tries a change of the schema again while open transactions keep it from the table.
pub(in crate::store) async fn retry_while_locked<T, F: Future<Output = Result<T>>>(
    table: &str,
    change: impl FnMut() -> F,
) -> Result<T> {
    let tries = ConstantBuilder::new().with_delay(Duration::from_secs(2)).with_max_times(100);
    let changed = change.retry(tries).when(|error| matches!(error, Error::Locked(_)));
    let changed = changed.notify(|_, _| tracing::warn!(table, "waiting for the table's open transactions to end"));
    changed.await.map_err(|error| match error {
        Error::Locked(_) => {
            Error::from(problem!("an open transaction has been using `{table}` for minutes"; "end it, and try again"))
        }
        error => error,
    })
}
