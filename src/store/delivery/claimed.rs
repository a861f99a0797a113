//! A row that this relay is working on. It is not claimed again meanwhile, even if its transaction was lost.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::row::{Change, Row, RowId, Time, between};

/// The rows that have a [`Claimed`]. The table may not show it, so no claim of this relay takes them again.
pub(in crate::store) type InProgress = Arc<Mutex<HashSet<RowId>>>;

/// Only a claim makes one, and only its holder can write the row's result.
#[derive(Debug)]
pub struct Claimed {
    /// As it was before the claim.
    pub row: Row,
    /// The row before it in its run.
    pub(in crate::store) follows: Option<RowId>,
    /// What is written if the row has no result when its claim commits.
    pub(in crate::store) lease: Change,
    /// Whether the server has confirmed that the lease is written.
    pub(in crate::store) has_lease: AtomicBool,
    pub(in crate::store) renewed_until: Mutex<Option<Time>>,
    pub(in crate::store) moment: ClockReading,
    pub(in crate::store) in_progress: InProgress,
}

/// A reading of the database's clock, which lies between two instants of the relay's.
#[derive(Debug, Clone, Copy)]
pub(in crate::store) struct ClockReading {
    pub time: Time,
    pub asked: Instant,
    pub answered: Instant,
}

impl Claimed {
    pub fn claimed_at(&self) -> Time {
        self.moment.time
    }

    /// The database's clock, never ahead of it.
    pub fn now(&self) -> Time {
        self.moment.time + self.moment.answered.elapsed()
    }

    /// An instant no later than the one at which the database's clock shows `time`.
    pub fn instant_of(&self, time: Time) -> Instant {
        const FAR: Duration = Duration::from_secs(86_400);
        self.moment.asked + between(self.moment.time, time).min(FAR)
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.in_progress.lock().remove(&self.row.id);
    }
}
