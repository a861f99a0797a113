//! A budget in bytes for one destination's large messages. Small ones are bounded by their number alone, so that
//! large rows which hang hold up no small one.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::Notify;

pub struct MemoryBudget {
    limit: usize,
    largest_small: usize,
    used: AtomicUsize,
    /// What a row of the last batch took from the budget, on average. A row's size is known only once it is loaded.
    expected: AtomicUsize,
    released: Notify,
}

/// Dropping it gives the bytes back.
pub struct Reservation(Option<(Arc<MemoryBudget>, usize)>);

impl MemoryBudget {
    pub fn new(limit: usize, max_in_flight: usize) -> Arc<Self> {
        let (limit, largest_small) = (limit.max(1), limit / 4 / max_in_flight);
        Arc::new(Self { limit, largest_small, used: 0.into(), expected: 0.into(), released: Notify::new() })
    }

    /// What a message of this size takes from the budget.
    pub fn cost(&self, size: usize) -> usize {
        if size > self.largest_small { size } else { 0 }
    }

    /// The last message may overdraw the budget, so that none is too large for it.
    pub fn reserve(self: &Arc<Self>, cost: usize) -> Option<Reservation> {
        if cost == 0 {
            return Some(Reservation(None));
        }
        self.used.try_update(Relaxed, Relaxed, |used| (used < self.limit).then_some(used + cost)).ok()?;
        Some(Reservation(Some((self.clone(), cost))))
    }

    /// For a row's further devices. It may overdraw too, or a row with many would never fit.
    pub fn enlarge(self: &Arc<Self>, reservation: &mut Reservation, cost: usize) {
        if cost > 0 {
            self.used.fetch_add(cost, Relaxed);
            reservation.0.get_or_insert_with(|| (self.clone(), 0)).1 += cost;
        }
    }

    pub fn expect(&self, cost_per_row: usize) {
        self.expected.store(cost_per_row, Relaxed);
    }

    /// How many rows the whole budget is likely to hold.
    pub fn rows_in_all(&self) -> usize {
        self.limit.div_ceil(self.expected.load(Relaxed).max(1))
    }

    /// Waits until a row is likely to fit, and says how many are.
    pub async fn rows_that_fit(&self) -> usize {
        loop {
            let released = self.released.notified();
            match (self.limit.saturating_sub(self.used.load(Relaxed)), self.expected.load(Relaxed)) {
                (_, 0) => return usize::MAX,
                (0, _) => released.await,
                (free, expected) => return free.div_ceil(expected),
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some((budget, cost)) = &self.0 {
            budget.used.fetch_sub(*cost, Relaxed);
            budget.released.notify_waiters();
        }
    }
}
