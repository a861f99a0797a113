//! Statements that ran at the start, and that MySQL now refuses.

use parking_lot::Mutex;

use crate::store::Error;

#[derive(Default)]
pub struct Refusals {
    pub load: Refusal,
    pub poll: Refusal,
    pub write: Refusal,
}

/// The error of one statement's last run, unless waiting would fix it.
#[derive(Default)]
pub struct Refusal(Mutex<Option<Error>>);

impl Refusal {
    /// `None` is a success. Returns whether the statement was refused before.
    pub fn record(&self, error: Option<&Error>) -> bool {
        std::mem::replace(&mut *self.0.lock(), error.filter(|error| !error.is_temporary()).cloned()).is_some()
    }

    pub fn get(&self) -> Option<Error> {
        self.0.lock().clone()
    }
}
