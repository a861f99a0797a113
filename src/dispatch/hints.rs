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

#[derive(Debug, Clone)]
pub struct Hint {
    pub id: RowId,
    /// Known if the id came from the binlog.
    pub committed_at: Option<Time>,
    /// It must have a claim to itself.
    alone: bool,
    misses: u32,
}

impl Hint {
    pub fn polled(id: RowId) -> Self {
        Self { id, committed_at: None, alone: false, misses: 0 }
    }

    pub fn committed(id: RowId, at: Time) -> Self {
        Self { committed_at: Some(at), ..Self::polled(id) }
    }

    pub fn alone(id: RowId) -> Self {
        Self { alone: true, ..Self::polled(id) }
    }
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
    /// Returns false if some were dropped. The oldest go first, so that a new row is not kept behind a backlog.
    #[must_use]
    pub fn push(&self, hints: impl IntoIterator<Item = Hint>) -> bool {
        let mut state = self.state.lock();
        state.ready.extend(hints);
        let excess = state.ready.len().saturating_sub(CAPACITY);
        state.ready.drain(..excess);
        if !state.ready.is_empty() {
            self.added.notify_one();
        }
        excess == 0
    }

    /// Puts these last, and takes their earlier hints out.
    pub fn push_again(&self, ids: Vec<RowId>) {
        let pushed: HashSet<_> = ids.iter().collect();
        self.state.lock().ready.retain(|hint| !pushed.contains(&hint.id));
        // Those that are dropped are still the poller's to find.
        let _ = self.push(ids.into_iter().map(Hint::polled));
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
        while batch.len() < most && batch.first().is_none_or(|first| !first.alone) {
            let fits = |hint: &mut Hint| !hint.alone || batch.is_empty();
            let Some(hint) = (match order {
                Order::OldestFirst => ready.pop_front_if(fits),
                Order::NewestFirst => ready.pop_back_if(fits),
            }) else {
                break;
            };
            batch.push(hint);
        }
        batch
    }
}

#[derive(Clone, Copy)]
pub enum Order {
    OldestFirst,
    NewestFirst,
}
