//! Writes results, but only to rows that are still as their claim left them.

use std::collections::{HashMap, HashSet};

use super::{Claimed, Error, Result, Store, rows::RowWrite, sql::id_list};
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
        let mut session = self.pool.session().await.map_err(|error| Error::Unavailable(error.to_string()))?;
        let sql = format!(
            "SELECT {id}, {}, {}, {} FROM {by_id} WHERE {wanted} FOR UPDATE SKIP LOCKED",
            table.status, table.retry_count, table.updated_at
        );
        let mut locked = HashMap::with_capacity(results.len());
        for mut cells in session.begin(&sql).await? {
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

        // SKIP LOCKED does not tell a locked row from a deleted one.
        let mut skipped: Vec<_> =
            results.iter().zip(&mut states).filter(|(_, state)| **state == Settled::Locked).collect();
        if !skipped.is_empty() {
            let ids = id_list(skipped.iter().map(|((claimed, _), _)| &claimed.row.id));
            let rows = session.rows(&format!("SELECT {id} FROM {by_id} WHERE {id} IN ({ids})")).await?;
            let existing =
                rows.into_iter().map(|mut cells| table.read_id(&mut cells)).collect::<Result<HashSet<_>>>()?;
            for (_, state) in skipped.iter_mut().filter(|((claimed, _), _)| !existing.contains(&claimed.row.id)) {
                **state = Settled::Stale;
            }
        }
        session.commit(&table.updates(&writes)).await?;
        Ok(states)
    }
}
