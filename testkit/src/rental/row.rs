//! An outbox row as it was read.

use std::fmt;

use chrono::NaiveDateTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Status {
    Pending,
    Sent,
    Failed,
    Expired,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Sent, Self::Failed, Self::Expired];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "PENDING",
            Self::Sent => "SENT",
            Self::Failed => "FAILED",
            Self::Expired => "EXPIRED",
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

/// Times are Seoul's wall clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutboxRow {
    pub id: u64,
    pub notification_id: u64,
    pub receiver_id: u64,
    pub status: Status,
    pub retry_count: u32,
    pub next_retry_at: NaiveDateTime,
    pub last_error: Option<String>,
    pub created_at: NaiveDateTime,
    pub updated_at: NaiveDateTime,
}

type Time = NaiveDateTime;
type Columns = (u64, u64, u64, String, u32, Time, Option<String>, Time, Time);

impl OutboxRow {
    pub(super) const COLUMNS: &str = "notification_push_outbox_id, notification_id, receiver_id, \
        delivery_status, retry_count, next_retry_at, last_error, created_at, updated_at";

    pub(super) fn from_columns(columns: Columns) -> Self {
        let status = Status::ALL.into_iter().find(|status| status.as_str() == columns.3);
        Self {
            id: columns.0,
            notification_id: columns.1,
            receiver_id: columns.2,
            status: status.expect("a known status"),
            retry_count: columns.4,
            next_retry_at: columns.5,
            last_error: columns.6,
            created_at: columns.7,
            updated_at: columns.8,
        }
    }

    /// `last_error`, or an empty string.
    pub fn error(&self) -> &str {
        self.last_error.as_deref().unwrap_or_default()
    }
}
