//! A row as `list`, `show`, `replay` and `cancel` print it.

use chrono::{DateTime, FixedOffset};
use serde::Serialize;

use super::output::{shorten, table};
use crate::{
    row::{Cause, Row, Status, Time},
    store::Store,
};

const LONGEST_ERROR_IN_A_LIST: usize = 80;

/// In `database.time_zone`, as the table holds it.
pub type LocalTime = DateTime<FixedOffset>;

#[derive(Serialize)]
pub struct RowView {
    /// Always text: not every reader of JSON keeps 64 bits.
    id: String,
    status: &'static str,
    in_flight: bool,
    retry_count: u32,
    cause: Option<&'static str>,
    pub last_error: Option<String>,
    /// How many devices have accepted a row that others have not.
    #[serde(skip_serializing_if = "Option::is_none")]
    accepted_by: Option<usize>,
    created_at: LocalTime,
    updated_at: Option<LocalTime>,
    next_retry_at: Option<LocalTime>,
    deliver_at: Option<LocalTime>,
    expires_at: Option<LocalTime>,
    destination: Option<String>,
    ordering_key: Option<String>,
}

pub fn status_name(row: &Row) -> &'static str {
    row.status.map_or("unknown", Status::label)
}

impl RowView {
    pub fn new(row: &Row, store: &Store) -> Self {
        let local = |time: Time| time.with_timezone(&store.rules.zone).fixed_offset();
        Self {
            id: row.id.to_string(),
            status: status_name(row),
            in_flight: row.is_in_flight(store.now()),
            retry_count: row.retry_count,
            cause: row.cause().map(Cause::code),
            last_error: row.last_error.clone(),
            accepted_by: Some(row.accepted.count()).filter(|count| *count > 0),
            created_at: local(row.created_at),
            updated_at: row.updated_at.map(local),
            next_retry_at: row.next_retry_at.filter(|_| row.status == Some(Status::Pending)).map(local),
            deliver_at: row.deliver_at.map(local),
            expires_at: row.expires_at.map(local),
            destination: row.destination.clone().filter(|name| !name.is_empty()),
            ordering_key: row.ordering_key.as_ref().map(|key| String::from_utf8_lossy(&key.0).into_owned()),
        }
    }

    fn state(&self) -> String {
        format!("{}{}", self.status, if self.in_flight { " (in flight)" } else { "" })
    }

    /// The names and values of the columns that have one.
    pub fn fields(&self) -> impl Iterator<Item = [String; 2]> {
        let fields = [
            ("id", Some(self.id.clone())),
            ("status", Some(self.state())),
            ("retries", Some(self.retry_count.to_string())),
            ("last error", self.last_error.clone()),
            ("accepted by", self.accepted_by.map(|count| format!("{count} of its devices"))),
            ("created", Some(clock(self.created_at))),
            ("updated", self.updated_at.map(clock)),
            ("next try", self.next_retry_at.map(clock)),
            ("deliver at", self.deliver_at.map(clock)),
            ("expires", self.expires_at.map(clock)),
            ("destination", self.destination.clone()),
            ("ordering key", self.ordering_key.clone()),
        ];
        fields.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?]))
    }

    pub fn table(rows: &[Self]) -> String {
        let header = ["ID", "STATUS", "RETRIES", "CREATED", "NEXT TRY", "LAST ERROR"].map(String::from);
        let lines = rows.iter().map(|row| {
            [
                row.id.clone(),
                row.state(),
                row.retry_count.to_string(),
                clock(row.created_at),
                row.next_retry_at.map(clock).unwrap_or_default(),
                shorten(row.last_error.as_deref().unwrap_or_default(), LONGEST_ERROR_IN_A_LIST),
            ]
        });
        table([header].into_iter().chain(lines))
    }
}

pub fn clock(time: LocalTime) -> String {
    time.format("%Y-%m-%d %H:%M:%S%:z").to_string()
}
