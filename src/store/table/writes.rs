//! Writes changes to many locked rows in few statements. A row that the table refuses holds up no other.

use std::{collections::HashMap, fmt::Write};

use crate::{
    row::{AcceptedDevices, Change, Row, RowId, Status, Time},
    store::{
        Bisection, Claimed, Error, Result,
        connection::pool::Session,
        side_tables::history::History,
        sql::{id_literal, literal},
        table::Table,
    },
};

/// The server tries a CASE's branches one by one for each row, so its cost grows with the square of this.
const LONGEST_CASE: usize = 100;
/// It keeps the rows' locks, and fails if the whole transaction is gone.
const UNDO: &str = "ROLLBACK TO before_writes";

/// A change to a locked row.
#[derive(Clone, Copy)]
pub(in crate::store) struct RowWrite<'a> {
    pub id: &'a RowId,
    pub change: &'a Change,
    /// The change's count, as far as the column holds it.
    pub retry_count: u32,
    pub stored_retry_count: u32,
    pub updated_at: Time,
}

impl RowWrite<'_> {
    /// Those that may differ within one statement.
    fn values(&self) -> impl PartialEq {
        (&self.change.last_error, &self.change.accepted, self.change.next_retry_at, self.updated_at)
    }
}

impl Table {
    pub fn write<'a>(&self, row: &'a Row, change: &'a Change, now: Time) -> RowWrite<'a> {
        // A hold doubts the zone, so it writes no time of its own.
        let is_hold = change.last_error.as_ref().is_some_and(|text| text.starts_with(&self.zone_mark));
        let now = if is_hold { row.created_at } else { now };
        RowWrite {
            id: &row.id,
            change,
            retry_count: change.retry_count.min(self.most_retries),
            stored_retry_count: row.retry_count,
            updated_at: self.updated_at.stamp(row.updated_at, now),
        }
    }

    pub fn lease_write<'a>(&self, claimed: &'a Claimed) -> RowWrite<'a> {
        self.write(&claimed.row, &claimed.lease, claimed.claimed_at())
    }

    /// Makes the writes, commits and runs `afterwards`: in one round trip, unless the table refuses a write.
    /// Returns the rows that a constraint or a trigger refused.
    pub async fn commit(
        &self,
        session: Session,
        writes: &[RowWrite<'_>],
        history: Option<&History>,
        afterwards: &str,
    ) -> Result<HashMap<RowId, Error>> {
        let mut session = session.surviving_refusals();
        let mut refusals = HashMap::new();
        let statements = if writes.is_empty() { String::new() } else { self.revocable_writes(writes, history) };
        match session.commit_then(&statements, afterwards).await {
            Err(Error::Refused { .. }) if !writes.is_empty() => session.execute(UNDO).await?,
            result => return result.map(|()| refusals),
        };
        // A missing grant or column is no row's fault.
        session.execute(&self.empty_update()).await?;

        let mut batches = Bisection::of(writes);
        while let Some(batch) = batches.next() {
            let Some(error) = self.try_writes(&mut session, batch, None).await? else { continue };
            let Some(write) = batches.failed(batch) else { continue };
            // The table may cap the count. One of 0 would not mark a lease.
            let capped = RowWrite { retry_count: write.stored_retry_count, ..*write };
            if !(1..write.retry_count).contains(&capped.retry_count)
                || self.try_writes(&mut session, &[capped], None).await?.is_some()
            {
                refusals.insert(write.id.clone(), error);
            }
        }
        if let Some(history) = history {
            history.try_insert(&mut session, writes.iter().filter(|write| !refusals.contains_key(write.id))).await?;
        }
        session.commit_then("", afterwards).await?;
        Ok(refusals)
    }

    /// Returns the server's refusal, if there is one. Then nothing is changed.
    pub async fn try_writes(
        &self,
        session: &mut Session,
        writes: &[RowWrite<'_>],
        history: Option<&History>,
    ) -> Result<Option<Error>> {
        match session.execute(&self.revocable_writes(writes, history)).await {
            Err(error @ Error::Refused { .. }) => session.execute(UNDO).await.map(|_| Some(error.without_data())),
            result => result.map(|_| None),
        }
    }

    fn revocable_writes(&self, writes: &[RowWrite<'_>], history: Option<&History>) -> String {
        let insert = history.map(|history| history.insert_for(writes)).unwrap_or_default();
        format!("SAVEPOINT before_writes;{}{insert}", self.updates(writes.to_vec()))
    }

    /// Needs all that a write needs, and changes nothing.
    pub fn empty_update(&self) -> String {
        let Self { name, status, retry_count, last_error, next_retry_at, updated_at, .. } = self;
        let columns = [status, retry_count, last_error, &next_retry_at.name, &updated_at.name];
        format!("UPDATE {name} SET {} WHERE FALSE", columns.map(|column| format!("{column} = {column}")).join(", "))
    }

    /// Statements, each ended by a semicolon, for rows that the transaction has locked.
    pub fn updates(&self, mut writes: Vec<RowWrite<'_>>) -> String {
        let shape = |RowWrite { change, retry_count, .. }: &RowWrite<'_>| {
            (change.status as u8, *retry_count, change.next_retry_at.is_some(), change.is_lease())
        };
        writes.sort_unstable_by_key(|write| (shape(write), write.id));
        let mut sql = String::new();
        for group in writes.chunk_by(|a, b| shape(a) == shape(b)) {
            let is_uniform = group.iter().all(|write| write.values() == group[0].values());
            sql.extend(group.chunks(if is_uniform { group.len() } else { LONGEST_CASE }).map(|rows| self.update(rows)));
        }
        sql
    }

    /// For rows that get the same status and count, and all or none a lease or a new due time.
    fn update(&self, group: &[RowWrite<'_>]) -> String {
        let Change { status, next_retry_at, .. } = group[0].change;
        let rows = self.has_id(group.iter().map(|write| write.id));
        let on_sent = self.on_sent.as_ref().filter(|_| *status == Status::Sent);
        let stamp = |time| match on_sent {
            Some(_) => self.updated_at.literal_for_any_session(time),
            None => self.updated_at.literal(time),
        };
        let mut assignments = vec![
            self.is(*status),
            format!("{} = {}", self.retry_count, group[0].retry_count),
            self.assign(
                &self.last_error,
                group,
                |write| (write.change.last_error.as_deref(), &write.change.accepted),
                |(text, accepted)| self.error_literal(text, accepted),
            ),
            self.assign(&self.updated_at.name, group, |write| write.updated_at, stamp),
        ];
        if next_retry_at.is_some() {
            let next = &self.next_retry_at;
            let due = |write: &RowWrite<'_>| next.ceiling(write.change.next_retry_at.unwrap_or(write.updated_at));
            assignments.push(self.assign(&next.name, group, due, |due| next.literal(due)));
        }
        let leased = self.ordering.as_ref().filter(|it| it.writes_leased).and_then(|it| it.leased.as_ref());
        assignments.extend(leased.map(|column| format!("{column} = {}", group[0].change.is_lease())));
        assignments.extend(self.stamped_columns.iter().filter(|_| on_sent.is_none()).map(|it| format!("{it} = {it}")));
        let assignments = assignments.join(", ");
        match on_sent {
            Some(on_sent) => self.record_send(on_sent, &assignments, &rows, group.len(), group[0].updated_at) + ";",
            None => format!("UPDATE {} SET {assignments} WHERE {rows};", self.by_id()),
        }
    }

    /// `column = value`, with a CASE for the rows whose value differs from the first row's.
    fn assign<'a, T: PartialEq + Copy>(
        &self,
        column: &str,
        group: &[RowWrite<'a>],
        value: impl Fn(&RowWrite<'a>) -> T,
        to_sql: impl Fn(T) -> String,
    ) -> String {
        let usual = value(&group[0]);
        let mut exceptions = String::new();
        for write in group.iter().filter(|write| value(write) != usual) {
            let _ = write!(exceptions, " WHEN {} THEN {}", id_literal(write.id), to_sql(value(write)));
        }
        if exceptions.is_empty() {
            format!("{column} = {}", to_sql(usual))
        } else {
            format!("{column} = CASE {}{exceptions} ELSE {} END", self.id, to_sql(usual))
        }
    }

    fn error_literal(&self, text: Option<&str>, accepted: &AcceptedDevices) -> String {
        accepted.append_to(text, self.last_error_length).map_or_else(|| "NULL".to_owned(), literal)
    }
}
