//! The process's limit on sends a second.

use std::num::NonZeroU32;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::Mutex;

/// Rows in one claim. A larger batch spreads its commit over more rows, but makes a new row wait longer behind it.
const LARGEST_BATCH: usize = 1000;

pub struct Rate {
    /// The lock is fair, so destinations take turns.
    limiter: Option<Mutex<DefaultDirectRateLimiter>>,
    batch: usize,
}

impl Rate {
    /// 0 is no limit.
    pub fn new(per_second: u32) -> Self {
        // The burst lets sends catch up after a claim. It comes out of the limit, so that no second exceeds that.
        let burst = NonZeroU32::new(per_second / 40).unwrap_or(NonZeroU32::MIN);
        let Some(steady) = NonZeroU32::new(per_second.saturating_sub(burst.get() - 1)) else {
            return Self { limiter: None, batch: LARGEST_BATCH };
        };
        let limiter = RateLimiter::direct(Quota::per_second(steady).allow_burst(burst));
        Self { limiter: Some(Mutex::new(limiter)), batch: (burst.get() as usize).min(LARGEST_BATCH) }
    }

    /// How many rows may be claimed at once, so that none waits long for its turn.
    pub fn batch(&self) -> usize {
        self.batch
    }

    pub fn is_limited(&self) -> bool {
        self.limiter.is_some()
    }

    pub async fn turn(&self) {
        let Some(limiter) = &self.limiter else { return };
        let limiter = limiter.lock().await;
        while let Err(wait) = limiter.check() {
            tokio::time::sleep(wait.wait_time_from(governor::clock::Clock::now(limiter.clock()))).await;
        }
    }
}
