//! Reads rows' state columns.

use std::{collections::HashSet, fmt::Write};

use chrono::{NaiveDateTime, TimeDelta};

use crate::{
    problem::problem,
    row::{AcceptedDevices, OrderingKey, Row, RowId, RowState, Status, Time},
    store::{
        Error, Result,
        connection::pool::Session,
        sql::{Cells, id_list},
        table::Table,
    },
};

const SHORTEST_RANGE: usize = 8;

impl Table {
    /// The select list that [`Table::read_row`] reads.
    pub fn row_columns(&self) -> String {
        let Self { id, status, retry_count, last_error, next_retry_at, created_at, updated_at, .. } = self;
        let optional = [
            self.deliver_at.as_ref().map(|column| &column.name),
            self.expires_at.as_ref().map(|column| &column.name),
            self.destination.as_ref().map(|destination| &destination.column),
            self.ordering.as_ref().map(|ordering| &ordering.stored_key),
        ];
        let always =
            format!("{id}, {status}, {retry_count}, {last_error}, {next_retry_at}, {created_at}, {updated_at}");
        optional.into_iter().flatten().fold(always, |list, column| list + ", " + column)
    }

    pub fn read_row(&self, cells: &mut Cells, now: Time) -> Result<Row> {
        let row = self.read_state(cells, now)?;
        let (next_wall, created_wall, updated_wall) = (cells.due_wall(), cells.wall(), cells.wall());
        let created_at = created_wall.map_or(now, |wall| self.created_at.past(wall, now));
        let updated_at = updated_wall.map(|wall| self.updated_at.past(wall, now));
        let next_retry_at = next_wall.map(|next| match created_wall {
            Some(created) if row.state == RowState::New => created_at + self.first_delay(created, next, now),
            _ => self.next_retry_at.planned(next, updated_at.unwrap_or(created_at)),
        });
        let next_retry_at = match row.state {
            RowState::Leased => next_retry_at.map(|due_at| self.lease_end(due_at, created_at, updated_at)),
            _ => next_retry_at,
        };
        Ok(Row {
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
            ..row
        })
    }

    /// A claim leaves `next_retry_at` alone where a head start covers the lease, which then runs from `updated_at`.
    /// One that is no later than `created_at` is not a claim's, but a trigger's.
    pub fn lease_end(&self, next_retry_at: Time, created_at: Time, updated_at: Option<Time>) -> Time {
        let claimed_by = updated_at.filter(|updated_at| *updated_at > created_at).map(|at| at + self.updated_at.tick);
        claimed_by.map_or(next_retry_at, |claimed_by| next_retry_at.min(claimed_by + self.lease))
    }

    /// The select list that [`Table::read_fence`] reads.
    pub fn fence_columns(&self) -> String {
        let Self { id, status, retry_count, last_error, next_retry_at, updated_at, .. } = self;
        format!("{id}, {status}, {retry_count}, {last_error}, {next_retry_at}, {updated_at}")
    }

    /// Only the columns that a claim writes.
    pub fn read_fence(&self, cells: &mut Cells, now: Time) -> Result<Row> {
        let mut row = self.read_state(cells, now)?;
        row.next_retry_at = cells.wall().map(|wall| self.next_retry_at.planned(wall, now));
        row.updated_at = cells.wall().map(|wall| self.updated_at.past(wall, now));
        Ok(row)
    }

    /// The first four columns of either list.
    fn read_state(&self, cells: &mut Cells, now: Time) -> Result<Row> {
        let id = self.read_id(cells)?;
        let status = self.read_status(cells);
        let retry_count = cells.number().unwrap_or(0);
        let mut last_error = cells.text();
        let accepted = last_error.as_mut().map(AcceptedDevices::take_from).unwrap_or_default();
        let last_error = last_error.filter(|text| text.chars().any(|c| c != ' '));
        let state = RowState::decode(status, retry_count, last_error.as_deref(), &self.zone_mark);
        Ok(Row { status, state, retry_count, last_error, accepted, ..Row::new(id, now) })
    }

    pub fn read_id(&self, cells: &mut Cells) -> Result<RowId> {
        let id = cells.bytes().and_then(|bytes| self.id_type.read(bytes));
        id.ok_or_else(|| {
            Error::from(problem!("{} holds a value that is no id of its type", self.id; "correct that row's id"))
        })
    }

    fn read_status(&self, cells: &mut Cells) -> Option<Status> {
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
}
