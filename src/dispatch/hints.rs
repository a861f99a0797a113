//! A bounded queue of ids that are worth a claim. Losing one costs latency only: the poller finds its row.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::row::{RowId, Time};

const CAPACITY: usize = 4096;
/// An id that a claim did not find is tried again at once, and then after 1, 2, 4… ms: about four seconds in all.
const MOST_MISSES: u32 = 13;
const FRESH: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Hint {
    pub id: RowId,
    /// Known if the id came from the binlog.
    pub committed_at: Option<Time>,
    /// It must have a claim to itself.
    alone: bool,
    misses: u32,
    /// Until then the row counts as just written.
    fresh_until: Option<Instant>,
}

impl Hint {
    pub fn polled(id: RowId) -> Self {
        Self { id, committed_at: None, alone: false, misses: 0, fresh_until: None }
    }

    pub fn committed(id: RowId, at: Time) -> Self {
        Self { committed_at: Some(at), ..Self::aged(id, Duration::ZERO) }
    }

    pub fn aged(id: RowId, age: Duration) -> Self {
        Self { fresh_until: FRESH.checked_sub(age).map(|left| Instant::now() + left), ..Self::polled(id) }
    }

    pub fn alone(id: RowId) -> Self {
        Self { alone: true, ..Self::polled(id) }
    }
}

/// Which rows may have been left without a hint.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Missed {
    NewRows,
    /// Blocked ones too, which no poll finds.
    AnyRows,
}

#[derive(Default)]
pub struct Hints {
    state: Mutex<State>,
    added: Notify,
}

#[derive(Default)]
struct State {
    ready: VecDeque<Hint>,
    /// By when each is ready again, and a serial number that keeps the keys apart.
    missed: BTreeMap<(Instant, u64), Hint>,
    serial: u64,
}

impl Hints {
    /// Says what was dropped, if anything. The oldest go first, so that a new row is not kept behind a backlog.
    #[must_use]
    pub fn push(&self, hints: impl IntoIterator<Item = Hint>) -> Option<Missed> {
        let mut state = self.state.lock();
        state.ready.extend(hints);
        let excess = state.ready.len().saturating_sub(CAPACITY);
        let missed = |hint: Hint| if hint.committed_at.is_some() { Missed::NewRows } else { Missed::AnyRows };
        let dropped = state.ready.drain(..excess).map(missed).max();
        if !state.ready.is_empty() {
            self.added.notify_one();
        }
        dropped
    }

    /// Puts these last, and takes their earlier hints out.
    pub fn push_again(&self, hints: Vec<Hint>) {
        let pushed: HashSet<_> = hints.iter().map(|hint| &hint.id).collect();
        self.state.lock().ready.retain(|hint| !pushed.contains(&hint.id));
        // Those that are dropped are still the poller's to find.
        let _ = self.push(hints);
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().ready.is_empty()
    }

    pub fn is_crowded(&self) -> bool {
        self.state.lock().ready.len() > CAPACITY / 2
    }

    /// Tries these again later. Returns false if some were given up.
    #[must_use]
    pub fn missed(&self, hints: impl IntoIterator<Item = Hint>) -> bool {
        let (mut state, now, mut all_kept) = (self.state.lock(), Instant::now(), true);
        for hint in hints {
            if hint.misses >= MOST_MISSES || state.missed.len() >= CAPACITY {
                all_kept = false;
                continue;
            }
            state.serial += 1;
            let key = (now + Duration::from_millis((1 << hint.misses) / 2), state.serial);
            state.missed.insert(key, Hint { misses: hint.misses + 1, ..hint });
            self.added.notify_one();
        }
        all_kept
    }

    /// Waits until some are ready, and returns how many.
    pub async fn wait(&self) -> usize {
        loop {
            let next = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                while let Some(entry) = state.missed.first_entry().filter(|entry| entry.key().0 <= now) {
                    let hint = entry.remove();
                    state.ready.push_back(hint);
                }
                if !state.ready.is_empty() {
                    return state.ready.len();
                }
                state.missed.first_key_value().map(|((instant, _), _)| *instant)
            };
            match next {
                Some(instant) => drop(tokio::time::timeout_at(instant.into(), self.added.notified()).await),
                None => self.added.notified().await,
            }
        }
    }

    /// The next batch, of at most `most`.
    pub fn take(&self, most: usize, order: Order) -> Vec<Hint> {
        let ready = &mut self.state.lock().ready;
        let mut batch: Vec<Hint> = Vec::with_capacity(most.min(ready.len()));
        while let Some(newest) = ready.back()
            && batch.len() < most
            && batch.first().is_none_or(|first| !first.alone)
        {
            let place = match order {
                Order::OldestFirst => 0,
                Order::NewestFirst if newest.fresh_until > Some(Instant::now()) || fastrand::bool() => ready.len() - 1,
                Order::NewestFirst => fastrand::usize(..ready.len()),
            };
            if ready[place].alone && !batch.is_empty() {
                break;
            }
            batch.extend(ready.remove(place));
        }
        batch
    }
}

#[derive(Clone, Copy)]
pub enum Order {
    OldestFirst,
    /// Once none is fresh, every other one is taken at random: good rows may lie in the middle of bad ones.
    NewestFirst,
}
