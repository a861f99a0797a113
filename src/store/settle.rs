//! Writes results, but only to rows that are still as their claim left them.

use std::collections::HashMap;

use super::{Claimed, Error, Result, Store, rows::RowWrite};
use crate::row::{Change, Status};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settled {
    Written,
    /// The row was claimed again, changed or deleted. The result no longer counts.
    Stale,
    /// Another transaction holds the row. Try again.
    Locked,
}

impl Store {
    /// Says for each result, in order, what became of it.
    pub async fn settle(&self, results: &[(&Claimed, &Change)]) -> Result<Vec<Settled>> {
        let table = self.table();
        let (id, by_id) = (&table.id, table.by_id());
        let wanted = table.has_id(results.iter().map(|(claimed, _)| &claimed.row.id));
        // A refused login is no fault of these results, so they are kept.
        let mut session = self.pool.transaction().await.map_err(|error| Error::Unavailable(error.to_string()))?;
        let sql = format!(
            "SELECT {id}, {}, {}, {} FROM {by_id} WHERE {wanted} FOR UPDATE SKIP LOCKED",
            table.status, table.retry_count, table.updated_at
        );
        let mut locked = HashMap::with_capacity(results.len());
        for mut cells in session.rows(&sql).await? {
            locked.insert(table.read_id(&mut cells)?, (table.read_status(&mut cells), cells.number(), cells.wall()));
        }

        let now = results
            .iter()
            .map(|(claimed, _)| claimed)
            .max_by_key(|claimed| claimed.claimed_at())
            .map_or_else(|| self.now(), |last| last.now());
        let mut writes = Vec::with_capacity(results.len());
        let mut states = Vec::with_capacity(results.len());
        for (claimed, change) in results {
            let (retry_count, stamp) = claimed.fence;
            let as_claimed = (Some(Status::Pending), Some(retry_count), Some(table.updated_at.wall(stamp)));
            states.push(match locked.get(&claimed.row.id) {
                Some(current) if *current == as_claimed => {
                    writes.push(RowWrite {
                        id: &claimed.row.id,
                        change,
                        stamp: table.updated_at.stamp(Some(stamp), now),
                    });
                    Settled::Written
                }
                Some(_) => Settled::Stale,
                None => Settled::Locked,
            });
        }

        let ids = results.iter().map(|(claimed, _)| &claimed.row.id);
        let skipped: Vec<_> = ids.zip(&mut states).filter(|(_, state)| **state == Settled::Locked).collect();
        let existing = table.existing(&mut session, skipped.iter().map(|(id, _)| *id).collect()).await?;
        for (_, state) in skipped.into_iter().filter(|(id, _)| !existing.contains(id)) {
            *state = Settled::Stale;
        }
        session.commit(&table.updates(writes)).await?;
        Ok(states)
    }
}
