//! An outbox row and its life, as pure functions with no I/O.

mod devices;
mod due;
mod failure;
mod life;
mod source;
mod zone;

use std::{fmt, time::Duration};

use chrono::{DateTime, NaiveDateTime, Utc};

pub use self::{
    devices::{ACCEPTED_MARK, AcceptedDevices, MOST_DEVICES},
    due::{ClaimAction, Rules},
    failure::{Cause, Failure, Fault, without_reason},
    life::{Change, Disposition, FailedAttempt, Outcome, Policies, Policy, SLOW_LANE_MARK, Settlement, after_attempt},
    source::Source,
    zone::{CommitTime, ZoneGuard, format_offset, offset_of, zone_mark, zone_offset},
};

/// An instant on the database's clock.
pub type Time = DateTime<Utc>;

/// The time from `earlier` to `later`, or zero if they are the other way round.
pub fn between(earlier: Time, later: Time) -> Duration {
    (later - earlier).to_std().unwrap_or_default()
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum RowId {
    /// Wide enough for signed and unsigned BIGINT alike.
    Integer(i128),
    Text(Box<str>),
    Binary(Box<[u8]>),
}

impl fmt::Display for RowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(id) => id.fmt(f),
            Self::Text(id) => id.fmt(f),
            Self::Binary(id) => hex::encode(id).fmt(f),
        }
    }
}

impl RowId {
    /// The id for a log line or a terminal, where a text id must not start a new line.
    pub fn printable(&self) -> impl fmt::Display {
        fmt::from_fn(move |f| match self {
            Self::Text(id) => write!(f, "{}", id.escape_debug()),
            other => write!(f, "{other}"),
        })
    }
}

/// A value of the ordering key column, as MySQL sent it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct OrderingKey(pub Vec<u8>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Status {
    Pending,
    Sent,
    Failed,
    Expired,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Sent, Self::Failed, Self::Expired];
    pub const ENDED: [Self; 3] = [Self::Sent, Self::Failed, Self::Expired];

    pub fn label(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Sent => "sent",
            Self::Failed => "failed",
            Self::Expired => "expired",
        }
    }
}

/// Where a row is in its life. All states but the last are PENDING in the table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowState {
    /// As the application wrote it.
    New,
    /// Claimed, with no result yet: in flight until `next_retry_at`, and after that its lease has lapsed.
    Leased,
    /// Waits for `next_retry_at`, for the reason in `last_error`.
    Waiting,
    /// As `Waiting`, with its quick retries used up.
    SlowLane,
    /// Waits for an earlier row with its ordering key.
    Blocked,
    /// Waits because the table's time zone looks wrong.
    Held,
    Ended,
}

/// How the relay came upon a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Binlog,
    Poller,
}

impl Trigger {
    pub const ALL: [Self; 2] = [Self::Binlog, Self::Poller];

    pub fn label(self) -> &'static str {
        match self {
            Self::Binlog => "binlog",
            Self::Poller => "poller",
        }
    }
}

/// The columns that the relay keeps its state in, as they were when read.
#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub id: RowId,
    /// `None` for a word of the application's that the relay does not know.
    pub status: Option<Status>,
    pub state: RowState,
    pub retry_count: u32,
    /// `None` also for a blank one.
    pub last_error: Option<String>,
    /// Of a row with several devices, while others are still to accept it.
    pub accepted: AcceptedDevices,
    /// `None` is due at once.
    pub next_retry_at: Option<Time>,
    pub created_at: Time,
    /// `created_at` as the column holds it, which no time zone changes.
    pub stored_created_at: Option<NaiveDateTime>,
    pub updated_at: Option<Time>,
    pub deliver_at: Option<Time>,
    pub expires_at: Option<Time>,
    pub destination: Option<String>,
    pub ordering_key: Option<OrderingKey>,
}

impl Row {
    /// A row as a writer inserts it, with nothing optional.
    pub fn new(id: RowId, created_at: Time) -> Self {
        Self {
            id,
            status: Some(Status::Pending),
            state: RowState::New,
            retry_count: 0,
            last_error: None,
            accepted: AcceptedDevices::default(),
            next_retry_at: None,
            created_at,
            stored_created_at: Some(created_at.naive_utc()),
            updated_at: Some(created_at),
            deliver_at: None,
            expires_at: None,
            destination: None,
            ordering_key: None,
        }
    }

    pub fn cause(&self) -> Option<Cause> {
        Cause::of(self.last_error.as_deref()?)
    }

    pub fn is_in_flight(&self, now: Time) -> bool {
        self.state == RowState::Leased && self.next_retry_at.is_some_and(|lease_end| lease_end > now)
    }

    /// Whether a request for the row may have gone out since it was written or replayed.
    pub fn was_tried(&self) -> bool {
        match self.state {
            RowState::New | RowState::Held | RowState::Blocked => self.retry_count > 0,
            _ => self.retry_count > 0 || !matches!(self.cause(), Some(Cause::NotStarted | Cause::Replayed)),
        }
    }

    /// When the row could first have gone.
    pub fn start(&self) -> Time {
        self.deliver_at.map_or(self.created_at, |deliver_at| deliver_at.max(self.created_at))
    }

    pub fn expiry(&self, ttl: Option<Duration>) -> Option<Time> {
        self.expires_at.or_else(|| Some(self.start() + ttl?))
    }

    pub fn has_expired(&self, ttl: Option<Duration>, now: Time) -> bool {
        self.expiry(ttl).is_some_and(|expiry| now >= expiry)
    }
}

#[cfg(test)]
mod tests;
