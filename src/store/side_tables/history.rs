//! The side table that keeps failed attempts.

use std::{collections::HashSet, num::NonZeroU32};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use crate::{
    config::Config,
    identity::RELAY_NAME,
    row::{RowId, Time},
    store::{
        Error, Result, Store,
        connection::pool::Session,
        sql::{Cells, identifier, literal, time_literal},
        table::writes::RowWrite,
    },
};

/// One outbox's part of the side table.
pub(in crate::store) struct History {
    /// Quoted.
    name: String,
    /// The outbox's name, as a literal.
    outbox: String,
    complaints: DefaultDirectRateLimiter,
}

pub struct HistoryEntry {
    pub failed_at: Time,
    pub relay: String,
    pub cause: String,
    pub detail: String,
}

impl History {
    pub(in crate::store) fn configured(config: &Config) -> Option<Self> {
        Some(Self {
            name: identifier(&config.history.as_ref()?.table),
            outbox: literal(&config.outbox.table),
            complaints: RateLimiter::direct(Quota::per_minute(NonZeroU32::MIN)),
        })
    }

    /// A statement, ended by a semicolon. It is empty if no attempt has failed.
    pub(in crate::store) fn insert_for<'a>(&self, writes: impl IntoIterator<Item = &'a RowWrite<'a>>) -> String {
        let row = |write: &RowWrite<'_>| {
            let (attempt, id) = (write.change.failed_attempt.as_ref()?, literal(write.id.to_string()));
            let (at, relay) = (time_literal(attempt.at.naive_utc()), literal(&*RELAY_NAME));
            let (cause, detail) = (attempt.failure.cause, literal(attempt.failure.stored_detail()));
            Some(format!("({}, {id}, {at}, {relay}, '{cause}', {detail})", self.outbox))
        };
        let rows: Vec<_> = writes.into_iter().filter_map(row).collect();
        if rows.is_empty() { String::new() } else { self.insert(&rows.join(",")) + ";" }
    }

    /// A history that cannot be written must not keep the results from being written.
    pub(in crate::store) async fn try_insert<'a>(
        &self,
        session: &mut Session,
        writes: impl IntoIterator<Item = &'a RowWrite<'a>>,
    ) -> Result<()> {
        let insert = self.insert_for(writes);
        if insert.is_empty() {
            return Ok(());
        }
        match session.execute(&insert).await {
            Err(error @ Error::Refused { .. }) => {
                if self.complaints.check().is_ok() {
                    tracing::error!(error = %self.explain(error), "failed attempts are not being recorded");
                }
                Ok(())
            }
            result => result.map(drop),
        }
    }

    /// IGNORE also cuts a text that is too long.
    fn insert(&self, rows: &str) -> String {
        format!(
            "INSERT IGNORE INTO {} (outbox_table, outbox_id, failed_at, relay, cause, detail) VALUES {rows}",
            self.name
        )
    }

    /// The part of a statement after FROM. More conditions can follow.
    fn entries(&self) -> String {
        format!("{} WHERE outbox_table = {}", self.name, self.outbox)
    }

    fn explain(&self, error: Error) -> Error {
        error.explain(
            format!("cannot use the history table {}", self.name),
            "create it with `outbox-relay migrate`, check history.table, and grant SELECT, INSERT and DELETE on it",
        )
    }
}

impl Store {
    pub fn has_history(&self) -> bool {
        self.history.is_some()
    }

    /// With `[history]`, checks that the side table exists, and that the user may do there what a relay does.
    pub async fn check_history(&self, config: &Config) -> Result<()> {
        let Some(history) = &self.history else { return Ok(()) };
        let mut statements = vec![history.insert("('', '', NOW(), '', '', '')")];
        statements.extend(config.purges_on_schedule().then(|| format!("DELETE FROM {}", history.entries())));
        let mut session = self.pool.session().await?;
        for statement in statements {
            session.prepare(&statement).await.map_err(|error| history.explain(error))?;
        }
        Ok(())
    }

    /// A row's last `limit` failed attempts, oldest first.
    pub async fn history_of(&self, id: &RowId, limit: usize) -> Result<Vec<HistoryEntry>> {
        let Some(history) = &self.history else { return Ok(Vec::new()) };
        let sql = format!(
            "SELECT failed_at, relay, cause, detail FROM {} AND outbox_id = {} ORDER BY failed_at DESC LIMIT {limit}",
            history.entries(),
            literal(id.to_string())
        );
        let rows = self.pool.session().await?.rows(&sql).await.map_err(|error| history.explain(error))?;
        let entry = |mut cells: Cells| {
            let failed_at = cells.wall().unwrap_or_default().and_utc();
            let [relay, cause, detail] = std::array::from_fn(|_| cells.text().unwrap_or_default());
            HistoryEntry { failed_at, relay, cause, detail }
        };
        Ok(rows.into_iter().rev().map(entry).collect())
    }

    /// The next ids that have a history, as the side table spells and orders them.
    pub async fn ids_with_history(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let Some(history) = &self.history else { return Ok(Vec::new()) };
        let place = after.map_or("TRUE".to_owned(), |last| format!("outbox_id > {}", literal(last)));
        let sql = format!("SELECT outbox_id FROM {} AND {place} ORDER BY outbox_id LIMIT {limit}", history.entries());
        let rows = self.pool.session().await?.rows(&sql).await.map_err(|error| history.explain(error))?;
        let mut ids: Vec<_> = rows.into_iter().filter_map(|mut cells| cells.text()).collect();
        ids.dedup();
        Ok(ids)
    }

    /// Deletes the history of those of these rows that are gone, whoever deleted them. Returns the number of entries.
    pub async fn delete_orphaned_history(&self, ids: &[String]) -> Result<usize> {
        let Some(history) = &self.history else { return Ok(0) };
        let (table, mut session) = (self.table(), self.pool.session().await?);
        let row_ids: Vec<_> = ids.iter().filter_map(|id| table.id_type.parse(id)).collect();
        let existing = table.existing(&mut session, row_ids.iter().collect()).await?;
        let existing: HashSet<_> = existing.iter().map(RowId::to_string).collect();
        let gone: Vec<_> = ids.iter().filter(|id| !existing.contains(*id)).map(literal).collect();
        if gone.is_empty() {
            return Ok(0);
        }
        let sql = format!("DELETE FROM {} AND outbox_id IN ({})", history.entries(), gone.join(","));
        Ok(session.execute(&sql).await.map_err(|error| history.explain(error))? as usize)
    }
}
