//! The rows that the monolith writes for one notification.

use std::time::Duration;

use chrono::NaiveDateTime;
use mysql_async::prelude::Queryable;
use mysql_async::{Result, Value};

use super::{ROWS_PER_STATEMENT, Status, seoul_now};

const HEAD_START: Duration = Duration::from_secs(60);

/// One `notifications` row and an outbox row for each receiver. Unless told otherwise it is what the
/// monolith writes: PENDING, untouched, created now, with `next_retry_at` 60 s later.
#[derive(Clone, Debug)]
#[must_use]
pub struct Push {
    receivers: Vec<u64>,
    kind: String,
    values: Option<String>,
    status: Status,
    retry_count: u32,
    last_error: Option<String>,
    created_at: Option<NaiveDateTime>,
    next_retry_at: Option<NaiveDateTime>,
}

impl Push {
    pub fn to(member: u64) -> Self {
        Self::to_all(&[member])
    }

    pub fn to_all(members: &[u64]) -> Self {
        Self {
            receivers: members.to_vec(),
            kind: "USER_RENTAL_APPROVED".to_owned(),
            values: Some("우산".to_owned()),
            status: Status::Pending,
            retry_count: 0,
            last_error: None,
            created_at: None,
            next_retry_at: None,
        }
    }

    /// `notifications.type`.
    pub fn kind(mut self, kind: &str) -> Self {
        self.kind = kind.to_owned();
        self
    }

    /// `notifications.format_values`, or `None`.
    pub fn values<'a>(mut self, values: impl Into<Option<&'a str>>) -> Self {
        self.values = values.into().map(str::to_owned);
        self
    }

    pub fn status(mut self, status: Status) -> Self {
        self.status = status;
        self
    }

    pub fn retry_count(mut self, count: u32) -> Self {
        self.retry_count = count;
        self
    }

    pub fn last_error(mut self, error: &str) -> Self {
        self.last_error = Some(error.to_owned());
        self
    }

    /// Sets `updated_at` too.
    pub fn created_at(mut self, time: NaiveDateTime) -> Self {
        self.created_at = Some(time);
        self
    }

    /// As if it had been written this long ago.
    pub fn aged(self, age: Duration) -> Self {
        self.created_at(seoul_now() - age)
    }

    pub fn next_retry_at(mut self, time: NaiveDateTime) -> Self {
        self.next_retry_at = Some(time);
        self
    }

    /// Inserts the rows on the caller's connection or transaction, and returns the (first) outbox id.
    pub async fn write(&self, conn: &mut impl Queryable) -> Result<u64> {
        Ok(Self::write_all(std::slice::from_ref(self), conn).await?[0])
    }

    /// Inserts the rows on the caller's connection or transaction, and returns the outbox ids.
    pub async fn write_all(pushes: &[Self], conn: &mut impl Queryable) -> Result<Vec<u64>> {
        const NOTIFICATIONS: &str = "notifications (member_id, type, format_values, is_read, created_at)";
        const OUTBOX: &str = "notification_push_outbox (notification_id, receiver_id, delivery_status, \
            retry_count, next_retry_at, last_error, created_at, updated_at)";
        let now = seoul_now();
        let notifications = pushes.iter().map(|push| push.notification(now)).collect();
        let notification_ids = insert_rows(conn, NOTIFICATIONS, notifications).await?;
        let mut rows = Vec::new();
        for (push, notification) in pushes.iter().zip(notification_ids) {
            rows.extend(push.receivers.iter().map(|&to| push.outbox_row(notification, to, now)));
        }
        insert_rows(conn, OUTBOX, rows).await
    }

    fn notification(&self, now: NaiveDateTime) -> [Value; 5] {
        let member = self.receivers.first().copied().filter(|_| !self.kind.starts_with("ADMIN_"));
        [
            member.into(),
            self.kind.as_str().into(),
            self.values.as_deref().into(),
            false.into(),
            self.created_at.unwrap_or(now).into(),
        ]
    }

    fn outbox_row(&self, notification: u64, receiver: u64, now: NaiveDateTime) -> [Value; 8] {
        let created_at = self.created_at.unwrap_or(now);
        [
            notification.into(),
            receiver.into(),
            self.status.as_str().into(),
            self.retry_count.into(),
            self.next_retry_at.unwrap_or(created_at + HEAD_START).into(),
            self.last_error.as_deref().into(),
            created_at.into(),
            created_at.into(),
        ]
    }
}

/// Inserts into `target`, a table with its column list, and returns the generated ids.
pub(super) async fn insert_rows<const COLUMNS: usize>(
    conn: &mut impl Queryable,
    target: &str,
    rows: Vec<[Value; COLUMNS]>,
) -> Result<Vec<u64>> {
    let placeholders = format!("({})", ["?"; COLUMNS].join(","));
    let mut ids = Vec::with_capacity(rows.len());
    for chunk in rows.chunks(ROWS_PER_STATEMENT) {
        let values = vec![placeholders.as_str(); chunk.len()].join(",");
        let sql = format!("INSERT INTO {target} VALUES {values}");
        let result = conn.exec_iter(sql, chunk.as_flattened().to_vec()).await?;
        // InnoDB gives consecutive ids to an INSERT whose number of rows it knows beforehand.
        let first = result.last_insert_id().expect("a generated id");
        ids.extend((first..).take(chunk.len()));
    }
    Ok(ids)
}
