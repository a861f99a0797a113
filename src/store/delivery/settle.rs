//! Writes the results that came too late for their claim's commit, but only to rows that are still that claim's.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed};

use crate::{
    row::{Change, Row, RowId, RowState, Time},
    store::{
        Claimed, Error, Result, Store,
        table::{Table, time_column::TimeColumn},
    },
};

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

impl TimeColumn {
    fn holds_the_same(&self, a: Option<Time>, b: Option<Time>) -> bool {
        a.map(|time| self.wall(time)) == b.map(|time| self.wall(time))
    }
}

impl Table {
    /// One value may differ, because triggers stamp and count by themselves. But if the lease may never have been
    /// written, only `updated_at` tells it from the one that another relay wrote instead.
    fn has_lease_of(&self, row: &Row, claimed: &Claimed) -> bool {
        let lease = self.lease_write(claimed);
        let due_at =
            claimed.renewed_until.lock().or(claimed.lease.next_retry_at).map(|end| self.next_retry_at.ceiling(end));
        let has_its_stamp = self.updated_at.holds_the_same(row.updated_at, Some(lease.updated_at));
        let matches = [
            // The table may cap the count.
            [lease.retry_count, claimed.row.retry_count].contains(&row.retry_count),
            self.next_retry_at.holds_the_same(row.next_retry_at, due_at.or(claimed.row.next_retry_at)),
            has_its_stamp,
        ];
        row.state == RowState::Leased
            && (has_its_stamp || claimed.has_lease.load(Relaxed))
            && matches.into_iter().filter(|matches| *matches).count() >= 2
    }

    /// As after a claim whose transaction was lost.
    fn is_unchanged(&self, row: &Row, Claimed { row: before, .. }: &Claimed) -> bool {
        (row.state, row.retry_count, &row.last_error) == (before.state, before.retry_count, &before.last_error)
            && self.updated_at.holds_the_same(row.updated_at, before.updated_at)
    }
}

impl Store {
    /// Says for each result, in order, what became of it.
    pub async fn settle(&self, results: &[(&Claimed, &Change)]) -> Result<Vec<Settled>> {
        let states = self.write_if_still_claimed(results).await?;
        // Or another relay would send the row again at the end of each lease.
        let refused = results.iter().zip(&states).filter(|(_, state)| matches!(state, Settled::Refused(_)));
        let renewal = |claimed: &Claimed| Change {
            next_retry_at: Some(claimed.now() + self.rules.lease),
            ..claimed.lease.clone()
        };
        let renewals: Vec<_> = refused.map(|((claimed, _), _)| (*claimed, renewal(claimed))).collect();
        if !renewals.is_empty() {
            let renewals: Vec<_> = renewals.iter().map(|(claimed, change)| (*claimed, change)).collect();
            // The results that were written must be reported, whatever becomes of this.
            let renewed = self.write_if_still_claimed(&renewals).await.unwrap_or_default();
            for ((claimed, change), _) in renewals.iter().zip(renewed).filter(|(_, state)| *state == Settled::Written) {
                *claimed.renewed_until.lock() = change.next_retry_at;
                claimed.has_lease.store(true, Relaxed);
            }
        }
        Ok(states)
    }

    async fn write_if_still_claimed(&self, changes: &[(&Claimed, &Change)]) -> Result<Vec<Settled>> {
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
        let mut keyed_states: HashMap<&RowId, Settled> = HashMap::new();
        for (claimed, change) in changes {
            let row = locked.get(&claimed.row.id);
            let state = match row {
                Some(row) if table.has_lease_of(row, claimed) => Settled::Written,
                // If another relay has sent the start of a lost run again, the rest must go again too, to keep its order.
                Some(row) if table.is_unchanged(row, claimed) => match &claimed.follows {
                    Some(previous) => keyed_states.get(previous).cloned().unwrap_or(Settled::Stale),
                    None => Settled::Written,
                },
                None if existing.contains(&claimed.row.id) => Settled::Locked,
                _ => Settled::Stale,
            };
            writes.extend(row.filter(|_| state == Settled::Written).map(|row| table.write(row, change, now)));
            if claimed.row.ordering_key.is_some() {
                keyed_states.insert(&claimed.row.id, state.clone());
            }
            states.push(state);
        }
        let refused = table.commit(session, &writes, self.history.as_ref(), "").await?;
        for (id, state) in ids().zip(&mut states).filter(|_| !refused.is_empty()) {
            if let Some(error) = refused.get(id) {
                *state = Settled::Refused(error.to_string());
            }
        }
        Ok(states)
    }
}
