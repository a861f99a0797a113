//! Writes results, but only to rows that are still as their claim left them.

use std::collections::HashMap;

use super::{Claimed, Error, Result, Store, table::Table, time_column::TimeColumn, writes::RowWrite};
use crate::row::{Change, Row, RowState, Time};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Settled {
    Written,
    /// The row was claimed again, changed or deleted. The result no longer counts.
    Stale,
    /// Another transaction holds the row. Try again.
    Locked,
    /// A constraint or a trigger refuses the result, for the given reason. The lease was renewed if that could be.
    Refused(String),
}

/// What a claim wrote, by which its holder knows that the row is still its own.
#[derive(Debug, Clone, Copy)]
pub(super) struct Fence {
    pub retry_count: u32,
    pub lease_end: Option<Time>,
    pub updated_at: Time,
}

impl Table {
    /// A later claim changes both times. One value may differ, because triggers stamp and count by themselves.
    fn is_fenced(&self, row: &Row, fence: Fence) -> bool {
        let is_same = |column: &TimeColumn, a: Option<Time>, b: Option<Time>| {
            a.map(|time| column.wall(time)) == b.map(|time| column.wall(time))
        };
        let matches = [
            row.retry_count == fence.retry_count,
            is_same(&self.next_retry_at, row.next_retry_at, fence.lease_end),
            is_same(&self.updated_at, row.updated_at, Some(fence.updated_at)),
        ];
        row.state == RowState::Leased && matches.into_iter().filter(|matches| *matches).count() >= 2
    }
}

impl Store {
    /// Says for each result, in order, what became of it.
    pub async fn settle(&self, results: &[(&Claimed, &Change)]) -> Result<Vec<Settled>> {
        let states = self.write_fenced(results, false).await?;
        // Or the row would be sent again at the end of each lease.
        let refused = results.iter().zip(&states).filter(|(_, state)| matches!(state, Settled::Refused(_)));
        let renewals: Vec<_> = refused.map(|((claimed, _), _)| (*claimed, self.renewal(claimed))).collect();
        if !renewals.is_empty() {
            let renewals: Vec<_> = renewals.iter().map(|(claimed, change)| (*claimed, change)).collect();
            // The results that were written must be reported, whatever becomes of this.
            let _ = self.write_fenced(&renewals, true).await;
        }
        Ok(states)
    }

    fn renewal(&self, claimed: &Claimed) -> Change {
        let lease = Change::waiting(&claimed.row, Some(claimed.now() + self.rules.lease), None);
        Change { retry_count: claimed.fence.retry_count, ..lease }
    }

    async fn write_fenced(&self, changes: &[(&Claimed, &Change)], keeps_fence: bool) -> Result<Vec<Settled>> {
        let table = self.table();
        let ids = || changes.iter().map(|(claimed, _)| &claimed.row.id);
        let newest = changes.iter().map(|(claimed, _)| claimed).max_by_key(|claimed| claimed.claimed_at());
        // A refused login is no fault of these results, so they are kept.
        let mut session = self.pool.transaction().await.map_err(|error| Error::Unavailable(error.to_string()))?;
        let rows = format!("{} WHERE {}", table.by_id(), table.has_id(ids()));
        let found =
            session.rows(&format!("SELECT {} FROM {rows} FOR UPDATE SKIP LOCKED", table.fence_columns())).await?;
        let now = newest.map_or_else(|| self.now(), |claimed| claimed.now());
        let mut locked = HashMap::with_capacity(changes.len());
        for mut cells in found {
            let row = table.read_fence(&mut cells, now)?;
            locked.insert(row.id.clone(), row);
        }
        let existing = table.existing(&mut session, ids().filter(|id| !locked.contains_key(id)).collect()).await?;

        let (mut writes, mut states) = (Vec::with_capacity(changes.len()), Vec::with_capacity(changes.len()));
        for (claimed, change) in changes {
            states.push(match locked.get(&claimed.row.id) {
                Some(row) if table.is_fenced(row, claimed.fence) => {
                    let write = table.write(row, change, now);
                    writes.push(if keeps_fence {
                        RowWrite { updated_at: claimed.fence.updated_at, ..write }
                    } else {
                        write
                    });
                    Settled::Written
                }
                None if existing.contains(&claimed.row.id) => Settled::Locked,
                _ => Settled::Stale,
            });
        }
        let refused = table.commit(session, &writes, "").await?.refused;
        for (id, state) in ids().zip(&mut states).filter(|_| !refused.is_empty()) {
            if let Some(error) = refused.get(id) {
                *state = Settled::Refused(error.to_string());
            }
        }
        Ok(states)
    }
}
