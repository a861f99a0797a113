//! After a time in which nobody could write, other relays still hold results whose leases have ended meanwhile.
//! Lapsed rows are left alone until those relays have had time to write them.

use std::time::{Duration, Instant};

const GRACE: Duration = Duration::from_secs(6);
/// Connections that keep failing must not keep lapsed rows waiting for ever.
const BETWEEN_GRACES: Duration = Duration::from_secs(3);
/// The write check runs once a second. If none passes for this long, it waits for a lock, or this process was frozen.
const LONGEST_GAP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(in crate::store) struct Grace {
    has_failed: bool,
    /// When the last check passed, or else the first began.
    checked_at: Option<Instant>,
    began_at: Option<Instant>,
}

impl Grace {
    pub fn statement_failed(&mut self) {
        self.has_failed = true;
    }

    pub fn check_began(&mut self, now: Instant) {
        self.checked_at.get_or_insert(now);
    }

    pub fn check_passed(&mut self, now: Instant) {
        if self.is_due(now) {
            self.began_at = Some(now);
        }
        (self.has_failed, self.checked_at) = (false, Some(now));
    }

    /// Also before the check has passed, because a claim that waited for the same lock may be served first.
    pub fn is_on(&self, now: Instant) -> bool {
        self.is_due(now) || self.began_at.is_some_and(|at| now - at < GRACE)
    }

    fn is_due(&self, now: Instant) -> bool {
        let is_stalled = self.has_failed || self.checked_at.is_some_and(|at| now - at > LONGEST_GAP);
        is_stalled && self.began_at.is_none_or(|at| now - at > GRACE + BETWEEN_GRACES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    #[test]
    fn it_runs_from_the_end_of_a_stall_even_if_nothing_failed() {
        let (at, mut grace) = (clock(), Grace::default());
        grace.check_began(at(0));
        grace.check_passed(at(0));
        assert!(!grace.is_on(at(1)));

        grace.check_began(at(1));
        assert!(grace.is_on(at(4)));
        (4..=9).for_each(|second| grace.check_passed(at(second)));
        assert_eq!([9, 10].map(|second| grace.is_on(at(second))), [true, false]);
    }

    #[test]
    fn failures_without_end_leave_gaps_for_lapsed_rows() {
        let (at, mut grace) = (clock(), Grace::default());
        let mut gaps = Vec::new();
        for second in 0..20 {
            grace.statement_failed();
            gaps.extend((!grace.is_on(at(second))).then_some(second));
            grace.check_passed(at(second));
        }
        assert_eq!(gaps, [6, 7, 8, 9, 16, 17, 18, 19]);
    }
}
