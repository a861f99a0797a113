//! Replays and cancels rows for an operator.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use crate::{
    row::{Cause, Change, Row, RowId, Source, Status, Time},
    store::{
        Error, Filter, Result, Store,
        table::{Table, time_column::TimeColumn},
    },
};

const FRESH_EXPIRY_WITHOUT_TTL: Duration = Duration::from_secs(86_400);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowEdit {
    Replay,
    Cancel,
}

impl RowEdit {
    /// The statuses that it can apply to. A sent row is replayed only if its status is named.
    pub fn allowed_statuses(self) -> &'static [Status] {
        match self {
            Self::Replay => &Status::ENDED,
            Self::Cancel => &[Status::Pending],
        }
    }

    /// The statuses that it applies to unless others are named.
    pub fn statuses(self) -> &'static [Status] {
        match self {
            Self::Replay => &[Status::Failed, Status::Expired],
            Self::Cancel => &[Status::Pending],
        }
    }
}

/// What became of a batch. The rows that are in none of the lists are gone, or no longer match.
#[derive(Default)]
pub struct Edited {
    /// As they were before.
    pub overwritten: Vec<Row>,
    pub in_flight: Vec<RowId>,
    /// Another transaction holds them.
    pub locked: Vec<RowId>,
}

impl Store {
    /// Changes, in one transaction, those of the rows that still have one of `statuses` and pass `filter`.
    /// `record` gets them before the commit, so that no interruption leaves a change unrecorded.
    pub async fn edit(
        &self,
        edit: RowEdit,
        ids: &[RowId],
        statuses: &[Status],
        filter: &Filter,
        record: impl FnOnce(&[Row]),
    ) -> Result<Edited> {
        let table = self.table();
        let allowed = edit.allowed_statuses().iter().filter(|status| statuses.contains(status));
        let matches =
            allowed.fold("FALSE".to_owned(), |any, status| format!("{any} OR ({})", table.matches(*status, filter)));
        let lock = format!(
            "SELECT {matches}, {} FROM {} WHERE {} FOR UPDATE SKIP LOCKED",
            table.row_columns(),
            table.by_id(),
            table.has_id(ids)
        );

        let kinds = match edit == RowEdit::Replay
            && self.replay_needs_kinds()
            && self.source_columns().contains(&"kind".into())
        {
            true => self.load_columns(ids, &["kind"], &[]).await?,
            false => HashMap::new(),
        };

        let mut session = self.pool.transaction().await?;
        let (mut edited, mut skipped) = (Edited::default(), ids.iter().collect::<HashSet<_>>());
        let now = self.now();
        for mut cells in session.rows(&lock).await.map_err(|error| table.needs_update(error))? {
            let (is_match, row) = (cells.flag(), table.read_found(&mut cells, now)?);
            skipped.remove(&row.id);
            // A claim clears the cause, so such a row may match again once its try has ended.
            if edit == RowEdit::Cancel && row.is_in_flight(now) {
                edited.in_flight.push(row.id);
            } else if is_match {
                edited.overwritten.push(row);
            }
        }
        edited.locked.extend(table.existing(&mut session, skipped.into_iter().collect()).await?);

        let rows = &edited.overwritten;
        let (mut statements, changes): (_, Vec<_>) = match edit {
            RowEdit::Replay => {
                let change = |row| replayed(row, table.next_retry_at.stamp(None, now));
                (self.restart_ttls(&table, rows, &kinds, now), rows.iter().map(change).collect())
            }
            RowEdit::Cancel => (String::new(), rows.iter().map(cancelled).collect()),
        };
        let writes = rows.iter().zip(&changes).map(|(row, change)| table.write(row, change, now));
        // Last, so that an ON UPDATE clause does not replace the stamp.
        statements += &table.updates(writes.collect());
        record(rows);
        session.commit(&statements).await.map_err(|error| table.needs_update(error))?;
        Ok(edited)
    }

    /// Whether a replay must run the load query, because only some kinds have a TTL that runs from `created_at`.
    pub fn replay_needs_kinds(&self) -> bool {
        let policies = &self.rules.policies;
        self.table().expires_at.is_none() && policies.longest_ttl.is_some() && policies.unloaded.ttl.is_none()
    }

    /// UPDATE statements, each ended by a semicolon, that start the TTL of these rows afresh.
    fn restart_ttls(&self, table: &Table, rows: &[Row], kinds: &HashMap<RowId, Vec<Source>>, now: Time) -> String {
        let mut alike: HashMap<String, Vec<&RowId>> = HashMap::new();
        for row in rows {
            let kind = kinds.get(&row.id).and_then(|sources| sources[0].kind());
            alike.entry(self.fresh_ttl(table, row, kind, now)).or_default().push(&row.id);
        }
        let update =
            |(assignments, ids)| format!("UPDATE {} SET {assignments} WHERE {};", table.by_id(), table.has_id(ids));
        alike.into_iter().filter(|(assignments, _)| !assignments.is_empty()).map(update).collect()
    }

    fn fresh_ttl(&self, table: &Table, row: &Row, kind: Option<&str>, now: Time) -> String {
        let set = |column: &TimeColumn, time| format!("{column} = {}", column.literal(column.stamp(None, time)));
        let ttl = self.rules.policies.longest_ttl;
        let Some(expires_at) = &table.expires_at else {
            // It is part of the message's id, so it moves only where a TTL runs from it.
            return self.rules.policies.of(kind).ttl.map(|_| set(&table.created_at, now)).unwrap_or_default();
        };

        let scheduled = still_scheduled(row, now);
        let mut assignments = Vec::new();
        assignments.extend(table.deliver_at.iter().filter(|_| scheduled.is_none()).map(|column| set(column, now)));
        let start = scheduled.unwrap_or(now);
        if row.expires_at.is_none_or(|own_end| own_end < start + ttl.unwrap_or_default()) {
            let fresh_end = start + ttl.unwrap_or(FRESH_EXPIRY_WITHOUT_TTL);
            // With no expiry of its own, the row gets its kind's TTL, which runs from `deliver_at`.
            let can_inherit = expires_at.nullable && (table.deliver_at.is_some() || ttl.is_none());
            assignments.push(if can_inherit { format!("{expires_at} = NULL") } else { set(expires_at, fresh_end) });
        }
        assignments.join(", ")
    }
}

impl Table {
    fn needs_update(&self, error: Error) -> Error {
        error.explain("cannot change rows", format!("the user needs UPDATE on {}", self.name))
    }
}

fn still_scheduled(row: &Row, now: Time) -> Option<Time> {
    row.deliver_at.filter(|deliver_at| *deliver_at > now)
}

/// With a `last_error` the row does not count as new, so it is taken neither for one from a wrong zone nor for one
/// that the binlog missed.
fn replayed(row: &Row, now: Time) -> Change {
    let due_at = still_scheduled(row, now).unwrap_or(now);
    Change {
        retry_count: 0,
        ..Change::waiting(row, Some(due_at), Some(format!("{}: waits for its first new try", Cause::Replayed)))
    }
}

fn cancelled(row: &Row) -> Change {
    let earlier = row.last_error.as_ref().map(|text| format!("; before that: {text}")).unwrap_or_default();
    Change::ended(row, Status::Failed, Some(format!("{}: by an operator{earlier}", Cause::Cancelled)))
}
