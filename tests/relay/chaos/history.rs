//! All that a run records. The test, the fakes and MySQL share one wall clock.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::LEASE;

pub type Time = DateTime<Utc>;
pub type RowId = u64;
/// One of the three places in which a relay runs, with its own MySQL user, proxy and fake destination.
pub type Slot = usize;

#[derive(Default)]
pub struct History {
    pub server: String,
    pub duration: Duration,
    pub writes: BTreeMap<RowId, Write>,
    pub application_errors: Vec<ApplicationError>,
    pub faults: Vec<Fault>,
    pub has_a_stale_result: bool,
    pub requests: BTreeMap<RowId, Vec<Request>>,
    pub changes: BTreeMap<RowId, Vec<Change>>,
    pub token_changes: Vec<TokenChange>,
    /// Each row's status at the end.
    pub table: BTreeMap<RowId, String>,
    pub deleted_members: HashSet<u64>,
    pub unplanned_exits: Vec<String>,
    pub logs: Vec<(Slot, String)>,
}

impl History {
    pub fn changes_of(&self, row: RowId) -> &[Change] {
        self.changes.get(&row).map_or(&[], Vec::as_slice)
    }

    pub fn end_of(&self, row: RowId) -> Option<Time> {
        Some(self.changes_of(row).iter().find(|change| change.has_ended())?.at)
    }
}

/// A row as the application inserted it.
#[derive(Debug)]
pub struct Write {
    pub recipient: Recipient,
    pub inserted_at: Time,
    pub expires_at: Time,
    pub fate: Fate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Recipient {
    Member(u64),
    Key(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    /// When COMMIT returned.
    Committed(Time),
    RolledBack,
    /// The connection broke during COMMIT.
    Unknown,
}

#[derive(Debug)]
pub struct ApplicationError {
    pub connected_at: Time,
    pub at: Time,
    pub error: mysql_async::Error,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    Kill,
    Freeze,
    FreezePastLease,
    Cut,
    CutInMidReply,
    /// A cut as soon as a request has arrived, so before its claim commits if that has a hold.
    CutUnderHold,
    Refuse,
    StallOpenConnections,
    Stall,
    StallPastLease,
    MysqlRestart,
    MysqlKill,
    Outage,
    /// An outage that lets a request through now and then.
    Flapping,
    /// The destination refuses half of the rows, in long runs, and accepts the others.
    Poison,
    /// Not injected but measured: the machine held up a writer's sleep or COMMIT for over a second.
    SlowMachine,
}

#[derive(Debug)]
pub struct Fault {
    pub kind: FaultKind,
    /// `None` hits every relay.
    pub slot: Option<Slot>,
    pub from: Time,
    pub until: Time,
}

impl Fault {
    pub fn hits(&self, slot: Slot) -> bool {
        self.slot.is_none_or(|target| target == slot)
    }

    pub fn overlaps(&self, from: Time, until: Time) -> bool {
        self.from <= until && from <= self.until
    }

    pub fn suspends(&self, slot: Slot) -> bool {
        use FaultKind::{Freeze, FreezePastLease, SlowMachine};
        self.hits(slot) && matches!(self.kind, Freeze | FreezePastLease | SlowMachine)
    }
}

/// A request as a fake destination received it.
#[derive(Debug)]
pub struct Request {
    pub slot: Slot,
    pub at: Time,
    /// When the relay made it, by the message's own account.
    pub made: Range<Time>,
    pub token: String,
    pub answer: Answer,
    pub delay: Duration,
    pub in_outage: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Accepted,
    /// Accepted, and the connection closed with no reply.
    ReplyLost,
    /// Accepted, with a reply that comes after the relay's timeout.
    ReplyLate,
    Unavailable,
    /// Not accepted, and the connection closed.
    Dropped,
    /// A status that says nothing of whose fault it is, such as 404 or 500.
    Refused,
    Rejected,
    DeadToken,
}

impl Answer {
    pub fn is_accepted(self) -> bool {
        matches!(self, Self::Accepted | Self::ReplyLost | Self::ReplyLate)
    }
}

/// A committed UPDATE of an outbox row, with the values that it wrote.
#[derive(Debug)]
pub struct Change {
    pub slot: Slot,
    /// When the UPDATE ran.
    pub at: Time,
    pub status: String,
    pub retry_count: u32,
    /// The code that starts `last_error`.
    pub cause: Option<String>,
    pub next_retry_at: Time,
    pub updated_at: Time,
}

impl Change {
    pub fn has_ended(&self) -> bool {
        self.status != "PENDING"
    }

    pub fn is_lease(&self) -> bool {
        !self.has_ended() && self.retry_count > 0 && self.cause.is_none()
    }

    pub fn lease_end(&self) -> Time {
        self.next_retry_at.min(self.updated_at + LEASE)
    }

    pub fn has_cause(&self, code: &str) -> bool {
        self.cause.as_deref() == Some(code)
    }
}

#[derive(Debug)]
pub struct TokenChange {
    pub member: u64,
    /// `None` is the application.
    pub slot: Option<Slot>,
    pub at: Time,
    pub old: Option<String>,
    pub new: Option<String>,
}
