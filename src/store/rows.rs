//! Reads rows' state columns, and writes changes to many rows in few statements.

use std::{collections::HashSet, fmt::Write};

use chrono::{NaiveDateTime, TimeDelta};

use super::{
    Error, Result,
    pool::Session,
    sql::{Cells, id_list, id_literal, literal},
    table::Table,
};
use crate::row::{Change, OrderingKey, Row, RowId, Status, Time};

const SHORTEST_RANGE: usize = 8;
/// The server tries a CASE's branches one by one for each row, so its cost grows with the square of this.
const LONGEST_CASE: usize = 100;

/// A change to a locked row, and the `updated_at` to write with it.
pub(super) struct RowWrite<'a> {
    pub id: &'a RowId,
    pub change: &'a Change,
    pub stamp: Time,
}

impl Table {
    /// The select list that [`Table::read_row`] reads.
    pub fn row_columns(&self) -> String {
        let Self { id, status, retry_count, last_error, next_retry_at, created_at, updated_at, .. } = self;
        let optional = [
            self.deliver_at.as_ref().map(|column| &column.name),
            self.expires_at.as_ref().map(|column| &column.name),
            self.destination.as_ref().map(|destination| &destination.column),
            self.ordering.as_ref().map(|ordering| &ordering.key),
        ];
        let always =
            format!("{id}, {status}, {retry_count}, {last_error}, {next_retry_at}, {created_at}, {updated_at}");
        optional.into_iter().flatten().fold(always, |list, column| list + ", " + column)
    }

    /// Also returns `next_retry_at` as it stands, which is the row's place in the due index.
    pub fn read_row(&self, cells: &mut Cells, now: Time) -> Result<(Row, Option<NaiveDateTime>)> {
        let id = self.read_id(cells)?;
        let status = self.read_status(cells);
        let retry_count = cells.number().unwrap_or(0);
        let last_error = cells.text();
        let (next_wall, created_wall, updated_wall) = (cells.due_wall(), cells.wall(), cells.wall());
        let created_at = created_wall.map_or(now, |wall| self.created_at.past(wall, now));
        let updated_at = updated_wall.map(|wall| self.updated_at.past(wall, now));
        let next_retry_at = next_wall.map(|next| match created_wall {
            Some(created) if retry_count == 0 && last_error.is_none() => {
                created_at + self.first_delay(created, next, now)
            }
            _ => self.next_retry_at.planned(next, updated_at.unwrap_or(created_at)),
        });
        let row = Row {
            id,
            status,
            retry_count,
            last_error,
            next_retry_at,
            created_at,
            stored_created_at: created_wall,
            updated_at,
            deliver_at: self.deliver_at.as_ref().and_then(|column| Some(column.planned(cells.wall()?, created_at))),
            expires_at: self.expires_at.as_ref().and_then(|column| Some(column.deadline(cells.wall()?))),
            destination: self.destination.as_ref().and_then(|_| cells.text()),
            ordering_key: self
                .ordering
                .as_ref()
                .and_then(|_| cells.bytes())
                .filter(|key| !key.is_empty())
                .map(OrderingKey),
        };
        Ok((row, next_wall))
    }

    pub fn read_id(&self, cells: &mut Cells) -> Result<RowId> {
        let id = cells.bytes().and_then(|bytes| self.id_type.read(bytes));
        id.ok_or_else(|| Error::Unfit(format!("{} holds a value that is no id of its type", self.id)))
    }

    pub fn read_status(&self, cells: &mut Cells) -> Option<Status> {
        let word = cells.text()?;
        Status::ALL.into_iter().find(|status| self.statuses.word(*status).eq_ignore_ascii_case(&word))
    }

    /// How long after its creation a writer made a row due.
    pub fn first_delay(&self, created: NaiveDateTime, next: NaiveDateTime, now: Time) -> TimeDelta {
        let created_at = self.created_at.past(created, now);
        let real = self.next_retry_at.planned(next, created_at) - created_at;
        // A writer that adds a minute to its wall clock means a minute, even in the hour that repeats.
        let on_the_wall = next - created;
        let short = TimeDelta::zero()..TimeDelta::minutes(30);
        if self.created_at.zone == self.next_retry_at.zone && short.contains(&on_the_wall) { on_the_wall } else { real }
    }

    /// The condition that a row has one of these ids. A run of integers costs the server less as a range.
    pub fn has_id<'a>(&self, ids: impl IntoIterator<Item = &'a RowId>) -> String {
        let mut ids: Vec<_> = ids.into_iter().collect();
        ids.sort_unstable();
        let follows = |a: &&RowId, b: &&RowId| matches!((a, b), (RowId::Integer(a), RowId::Integer(b)) if a + 1 == *b);
        let (mut singles, mut ranges) = (Vec::new(), String::new());
        for run in ids.chunk_by(follows) {
            match run {
                // A scan locks the row after its range too, so that one is the run's own last.
                [first, .., before_last, last] if run.len() >= SHORTEST_RANGE => {
                    let _ = write!(ranges, " OR {} BETWEEN {first} AND {before_last}", self.id);
                    singles.push(*last);
                }
                _ => singles.extend(run),
            }
        }
        format!("({} IN ({}){ranges})", self.id, id_list(singles))
    }

    /// Which of these rows exist. SKIP LOCKED does not tell a locked row from a deleted one.
    pub async fn existing(&self, session: &mut Session, ids: Vec<&RowId>) -> Result<HashSet<RowId>> {
        if ids.is_empty() {
            return Ok(HashSet::new());
        }
        let sql = format!("SELECT {} FROM {} WHERE {}", self.id, self.by_id(), self.has_id(ids));
        session.rows(&sql).await?.into_iter().map(|mut cells| self.read_id(&mut cells)).collect()
    }

    pub fn write<'a>(&self, row: &'a Row, change: &'a Change, now: Time) -> RowWrite<'a> {
        RowWrite { id: &row.id, change, stamp: self.updated_at.stamp(row.updated_at, now) }
    }

    /// UPDATE statements, each ended by a semicolon, for rows that the transaction has locked.
    pub fn updates(&self, mut writes: Vec<RowWrite<'_>>) -> String {
        let shape = |RowWrite { change, .. }: &RowWrite<'_>| {
            (change.status as u8, change.retry_count, change.next_retry_at.is_some())
        };
        writes.sort_unstable_by_key(|write| (shape(write), write.id));
        let mut sql = String::new();
        for group in writes.chunk_by(|a, b| shape(a) == shape(b)) {
            let is_uniform = group.iter().all(|write| (write.change, write.stamp) == (group[0].change, group[0].stamp));
            sql.extend(group.chunks(if is_uniform { group.len() } else { LONGEST_CASE }).map(|rows| self.update(rows)));
        }
        sql
    }

    /// For rows that get the same status and count, and all or none a new due time.
    fn update(&self, group: &[RowWrite<'_>]) -> String {
        let Change { status, retry_count, next_retry_at, .. } = group[0].change;
        let mut assignments = vec![
            self.is(*status),
            format!("{} = {}", self.retry_count, self.most_retries.min(*retry_count)),
            self.assign(
                &self.last_error,
                group,
                |write| write.change.last_error.as_deref(),
                |text| self.error_literal(text),
            ),
            self.assign(&self.updated_at.name, group, |write| write.stamp, |stamp| self.updated_at.literal(stamp)),
        ];
        if next_retry_at.is_some() {
            let next = &self.next_retry_at;
            let due = |write: &RowWrite<'_>| next.ceiling(write.change.next_retry_at.unwrap_or(write.stamp));
            assignments.push(self.assign(&next.name, group, due, |due| next.literal(due)));
        }
        let rows = self.has_id(group.iter().map(|write| write.id));
        format!("UPDATE {} SET {} WHERE {rows};", self.by_id(), assignments.join(", "))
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

    fn error_literal(&self, last_error: Option<&str>) -> String {
        last_error.map_or_else(
            || "NULL".to_owned(),
            |text| literal(text.chars().take(self.last_error_length).collect::<String>()),
        )
    }
}
