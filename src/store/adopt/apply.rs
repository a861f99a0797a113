//! Runs the steps that a table still needs, so that its writers wait for a second at most.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{Adoption, administration, plan::MARKING};
use crate::store::{
    Error, IdType, Result,
    admin::migrations::{BRIEF_LOCK_WAIT, retry_while_locked},
    connection::pool::Session,
    sql::{id_literal, identifier},
    table::schema::Schema,
};

/// The rows that one transaction of the backfill looks at.
const BATCH: u64 = 5000;

/// How far [`Adoption::apply`] has come.
#[derive(Default)]
pub struct Progress {
    pub step: Mutex<&'static str>,
    /// While the unsent rows are being marked.
    pub rows_read: AtomicU64,
    pub rows_marked: AtomicU64,
}

impl Adoption {
    /// Without `marks_unsent` it leaves every row as it is.
    pub async fn apply(&self, marks_unsent: bool, progress: &Progress) -> Result<()> {
        let table = &self.schema.name;
        // Each try looks at the table again, and goes on from where each backfill stopped.
        let rests = Mutex::new(HashMap::new());
        let run = || async {
            let mut session = administration(&self.pool).await?;
            session.execute(BRIEF_LOCK_WAIT).await?;
            let current = Schema::read(&mut session, table).await?;
            for step in self.steps(Some(&current), marks_unsent) {
                *progress.step.lock() = step.purpose;
                if !step.is_backfill {
                    session.execute(&step.sql).await?;
                    continue;
                }
                while let Some(start) = { rests.lock().get(step.purpose).cloned().unwrap_or(Some("TRUE".to_owned())) } {
                    let (rest, changed) = self.update_batch(&mut session, &step.sql, &start).await?;
                    rests.lock().insert(step.purpose, rest);
                    progress.rows_read.fetch_add(BATCH, Relaxed);
                    progress.rows_marked.fetch_add(if step.purpose == MARKING { changed } else { 0 }, Relaxed);
                }
                progress.rows_read.store(0, Relaxed);
            }
            Ok(())
        };
        retry_while_locked(table, run).await.map_err(|error: Error| {
            error.explain(
                format!("cannot adopt `{table}`"),
                "it needs SELECT, UPDATE, ALTER and INDEX, and is safe to run again",
            )
        })
    }

    /// Goes along the primary key from `start`, a condition on the id. Returns the one for the rows that are left,
    /// and how many it changed.
    async fn update_batch(&self, session: &mut Session, update: &str, start: &str) -> Result<(Option<String>, u64)> {
        let (table, id) = (identifier(&self.schema.name), self.schema.column(&self.mapping.id)?);
        let (id_type, id) = (IdType::of(id), id.quoted());
        let find_last = format!("SELECT {id} FROM {table} WHERE {start} ORDER BY {id} LIMIT 1 OFFSET {}", BATCH - 1);
        let last = session.rows(&find_last).await?.pop().and_then(|mut cells| id_type?.read(cells.bytes()?));
        let last = last.as_ref().map(id_literal);
        let end = last.as_ref().map_or("TRUE".to_owned(), |last| format!("{id} <= {last}"));
        // An index on the application's status would be read whole for each batch.
        let update = update.replacen(&table, &format!("{table} FORCE INDEX (PRIMARY)"), 1);
        let changed = session.execute(&format!("{update} AND {start} AND {end}")).await?;
        Ok((last.map(|last| format!("{id} > {last}")), changed))
    }
}
