//! Fits a destination's claims to its hold: whether it gets one, how long a run may be, and how many rows are held at once.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::store::{Capacity, ClaimOutcome};

/// Rows in one claim under a hold. More would keep the last of them waiting for its send until the hold is over.
const LARGEST_BATCH: usize = 200;
/// The next claim runs while the last one's rows are being sent.
const OVERLAPPING_BATCHES: usize = 3;
/// Of one reply in the moving averages.
const WEIGHT: f64 = 1.0 / 16.0;

pub struct ClaimSizer {
    hold: Duration,
    batch: usize,
    /// Set if a run goes as one batch, and so takes no longer than one row.
    fixed_run_length: Option<usize>,
    /// A permit for each row that is under a hold and not yet answered.
    locked_rows: Arc<Semaphore>,
    averages: Mutex<Averages>,
}

struct Averages {
    /// Of the quicker replies that came within the hold.
    reply_time: Duration,
    share_within_hold: f64,
    /// In the last claim. With ordering keys one id brings a run.
    rows_per_run: usize,
}

impl ClaimSizer {
    /// `rate_batch` is how many rows the rate limit lets go at once.
    pub fn new(hold: Duration, rate_batch: usize, sends_batches: bool) -> Self {
        let batch = LARGEST_BATCH.min(rate_batch.div_ceil(2));
        let averages = Averages { reply_time: hold / 8, share_within_hold: 1.0, rows_per_run: 1 };
        let fixed_run_length = sends_batches.then_some(rate_batch.min(batch * OVERLAPPING_BATCHES));
        Self {
            hold,
            batch,
            fixed_run_length,
            locked_rows: Semaphore::new(batch * OVERLAPPING_BATCHES).into(),
            averages: averages.into(),
        }
    }

    /// Zero for a destination that is usually slower: its rows would be locked for longer, and leased all the same.
    pub fn hold(&self) -> Duration {
        if self.averages.lock().share_within_hold > 0.5 { self.hold } else { Duration::ZERO }
    }

    pub fn reply_time(&self) -> Duration {
        self.averages.lock().reply_time
    }

    pub fn replied(&self, after: Duration) {
        let (averages, is_within_hold) = (&mut *self.averages.lock(), after < self.hold);
        averages.share_within_hold += (f64::from(is_within_hold) - averages.share_within_hold) * WEIGHT;
        if is_within_hold {
            // It rises slowly. Shorter runs would mean more keys at once, and so slower replies still.
            let weight = if after > averages.reply_time { WEIGHT / 8.0 } else { WEIGHT };
            averages.reply_time = averages.reply_time.mul_f64(1.0 - weight) + after.mul_f64(weight);
        }
    }

    /// How many rows the next claim should select.
    pub fn most_runs(&self) -> usize {
        if self.hold().is_zero() { usize::MAX } else { self.batch.div_ceil(self.averages.lock().rows_per_run) }
    }

    /// Waits until so many runs may be held.
    pub async fn reserve(&self, runs: usize) -> Option<OwnedSemaphorePermit> {
        let rows = (runs * self.averages.lock().rows_per_run).min(self.batch);
        self.locked_rows.clone().acquire_many_owned(rows as u32).await.ok()
    }

    pub fn capacity(&self, runs: usize, time_left: Duration) -> Capacity {
        // The load, the first send's turn and a slow reply need the rest.
        let replies = time_left.mul_f64(0.7).div_duration_f64(self.reply_time().max(Duration::from_micros(1)));
        let rows_per_run =
            self.fixed_run_length.unwrap_or((replies as usize).clamp(1, self.batch * OVERLAPPING_BATCHES));
        Capacity { runs, rows_per_run, rows: self.batch }
    }

    pub fn claimed(&self, outcome: &ClaimOutcome) {
        let rows_per_run = &mut self.averages.lock().rows_per_run;
        // Ids that bring no run, as those of a key that is running, are best passed over in large claims.
        *rows_per_run = outcome.rows_wanted.checked_div(outcome.runs.len()).unwrap_or(*rows_per_run * 3 / 4).max(1);
    }
}
