//! Order per key. A key's first pending rows are claimed as a run, and only while none of its rows is in flight.
//!
//! A late commit can make two claims see different first rows. So a claim also takes a named lock for the key, without
//! waiting, from before it looks until it has committed.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use crate::{
    row::{ClaimAction, CommitTime, OrderingKey, Row, RowId, RowState, Status, Time},
    store::{Capacity, ClaimOutcome, ClaimTransaction, Result, Store, delivery::ordering::KeyQueue},
};

pub(in crate::store) const RELEASE_KEYS: &str = "DO RELEASE_ALL_LOCKS()";
/// Rows this far behind a run are reached soon. Those further back are marked as blocked, so that polls pass them by,
/// but only once they have waited this long: the mark costs as much as the result.
const NEAR_THE_FRONT: usize = 64;
const BLOCKED_AFTER: Duration = Duration::from_secs(5);

/// The keys that have a run in one of this relay's open transactions.
pub(in crate::store) type RunningKeys = HashMap<OrderingKey, RunningKey>;

pub(in crate::store) struct RunningKey {
    front: Vec<RowId>,
    /// Whether `front` was cut at a limit.
    is_long: bool,
    /// Whether another claim has left a row of the key to this run's holder.
    has_waiting_rows: bool,
}

impl RunningKey {
    /// Leaves a row to the run's holder. Returns whether the row is to be marked as blocked.
    fn take_over(&mut self, id: &RowId, start: Time, now: Time) -> bool {
        let is_known = self.front.contains(id);
        self.has_waiting_rows |= !is_known;
        self.is_long && !is_known && has_waited(start, now)
    }
}

impl Store {
    /// Whether a claim could do anything with a row that a poll has found. Most rows of a running key just wait.
    pub(in crate::store) fn is_worth_a_claim(
        &self,
        id: &RowId,
        key: Option<OrderingKey>,
        start: Time,
        now: Time,
    ) -> bool {
        let needs_a_mark = key.and_then(|key| Some(self.running_keys.lock().get_mut(&key)?.take_over(id, start, now)));
        needs_a_mark != Some(false) && !self.in_progress.lock().contains(id)
    }
}

/// What to claim next for an ordering key whose row has ended.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Successor {
    Row(RowId),
    /// It has to be looked up.
    FirstOf(OrderingKey),
}

/// One transaction's part of the [`RunningKeys`].
pub(in crate::store) struct LockedKeys {
    store: Arc<Store>,
    keys: Vec<OrderingKey>,
    has_locks: bool,
}

impl LockedKeys {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, keys: Vec::new(), has_locks: false }
    }

    pub fn has_locks(&self) -> bool {
        self.has_locks
    }

    /// `written` has the status that each row was committed with. One that is still pending keeps its key waiting.
    pub fn release(mut self, written: &HashMap<&RowId, Status>) -> Vec<Successor> {
        let mut running = self.store.running_keys.lock();
        let successor = |key: OrderingKey| {
            let RunningKey { front, is_long, has_waiting_rows } = running.remove(&key)?;
            match front.into_iter().find(|id| written.get(id).is_none_or(|status| *status == Status::Pending)) {
                Some(next) if !written.contains_key(&next) => Some(Successor::Row(next)),
                waiting => (has_waiting_rows || (is_long && waiting.is_none())).then_some(Successor::FirstOf(key)),
            }
        };
        self.keys.drain(..).filter_map(successor).collect()
    }
}

impl Drop for LockedKeys {
    fn drop(&mut self) {
        let mut running = self.store.running_keys.lock();
        for key in &self.keys {
            running.remove(key);
        }
    }
}

impl ClaimTransaction {
    /// Turns due rows into runs that may go. A run may also have rows that were not among them.
    pub(in crate::store) async fn form_runs(
        &mut self,
        due: Vec<Row>,
        capacity: Capacity,
        now: Time,
        outcome: &mut ClaimOutcome,
    ) -> Result<Vec<Vec<Row>>> {
        let (keyed, unkeyed): (Vec<_>, Vec<_>) = due.into_iter().partition(|row| row.ordering_key.is_some());
        let mut runs: Vec<_> = unkeyed.into_iter().map(|row| vec![row]).collect();
        outcome.rows_wanted = runs.len();
        let keyed = self.leave_to_running_keys(keyed, now);
        if keyed.is_empty() {
            return Ok(runs);
        }
        self.locked_keys.has_locks = true;
        let depth = capacity.rows_per_run + NEAR_THE_FRONT;
        let queues = self.store.table().lock_keys(&mut self.session, &keyed, depth, now).await?;
        let mut rows: HashMap<_, _> = keyed.into_iter().map(|row| (row.id.clone(), row)).collect();

        let (free, mut taken): (Vec<_>, Vec<_>) = queues.into_iter().partition(|queue| self.is_free(queue));
        let share = if free.len() > 1 { capacity.rows.saturating_sub(runs.len()) / free.len() } else { usize::MAX };
        let length = share.clamp(1, capacity.rows_per_run);
        let others = free.iter().flat_map(|queue| queue.front.iter().take(length)).filter(|id| !rows.contains_key(id));
        let others: Vec<_> = others.cloned().collect();
        let mut next_rows = self.lock_due(&others).await?;

        let mut taken_rows = HashSet::new();
        for queue in free {
            // Two spellings that the collation finds equal are one queue, which the first of them runs.
            if queue.front.first().is_some_and(|first| !taken_rows.insert(first.clone())) {
                taken.push(queue);
                continue;
            }
            let mut run: Vec<Row> = Vec::new();
            for id in queue.front.iter().take(length) {
                // Another destination's dispatcher finds its own rows.
                let like = run.first().or_else(|| rows.get(&queue.asked_for[0]));
                let Some(row) = rows.get(id).or(next_rows.get(id)) else { break };
                // A row that has failed before may well again, and would take the rest back with it.
                if like.is_some_and(|like| like.destination != row.destination)
                    || run.first().is_some_and(Row::was_tried)
                {
                    break;
                }
                run.extend(rows.remove(id).or_else(|| next_rows.remove(id)));
            }
            let waiting = queue.asked_for.iter().filter_map(|id| rows.remove(id)).collect::<Vec<_>>();
            let Some(key) = run.first().and_then(|first| first.ordering_key.clone()) else {
                waiting.into_iter().for_each(|row| self.block(row, now));
                continue;
            };
            self.block_those_far_back(waiting, &queue, now);
            outcome.rows_wanted += queue.front.len().min(capacity.rows_per_run);
            let running =
                RunningKey { is_long: queue.front.len() >= depth, front: queue.front, has_waiting_rows: false };
            self.store.running_keys.lock().insert(key.clone(), running);
            self.locked_keys.keys.push(key);
            runs.push(run);
        }
        for queue in taken {
            let waiting = queue.asked_for.iter().filter_map(|id| rows.remove(id)).collect::<Vec<_>>();
            if queue.is_leased {
                waiting.into_iter().for_each(|row| self.block(row, now));
            } else {
                // The key's holder may not know of these.
                outcome.contended.extend(self.block_those_far_back(waiting, &queue, now));
            }
        }
        Ok(runs)
    }

    /// Returns the rows whose key has no run in this relay. The others follow when that run is committed.
    fn leave_to_running_keys(&mut self, rows: Vec<Row>, now: Time) -> Vec<Row> {
        let store = self.store.clone();
        let (mut running, mut others) = (store.running_keys.lock(), Vec::with_capacity(rows.len()));
        for row in rows {
            let Some(key) = row.ordering_key.as_ref().and_then(|key| running.get_mut(key)) else {
                others.push(row);
                continue;
            };
            if key.take_over(&row.id, row.start(), now) {
                self.block(row, now);
            }
        }
        others
    }

    /// A row of this relay's may be in flight with neither a lease nor a lock, if its transaction was lost.
    fn is_free(&self, queue: &KeyQueue) -> bool {
        let in_progress = self.store.in_progress.lock();
        queue.is_locked && !queue.is_leased && !queue.front.iter().any(|id| in_progress.contains(id))
    }

    /// Locks those of the rows that could go now.
    async fn lock_due(&mut self, ids: &[RowId]) -> Result<HashMap<RowId, Row>> {
        if ids.is_empty() {
            return Ok(HashMap::new());
        }
        let (rows, moment) = self.lock(ids).await?;
        let due = self.judge(rows, moment.time, |_| CommitTime::Unknown).into_iter();
        Ok(due.filter(|(_, action)| *action == ClaimAction::Send).map(|(row, _)| (row.id.clone(), row)).collect())
    }

    /// Returns the ids of the others.
    fn block_those_far_back(&mut self, rows: Vec<Row>, queue: &KeyQueue, now: Time) -> Vec<RowId> {
        let front: HashSet<_> = if rows.is_empty() { HashSet::new() } else { queue.front.iter().collect() };
        let (near, far): (Vec<_>, Vec<_>) =
            rows.into_iter().partition(|row| front.contains(&row.id) || !has_waited(row.start(), now));
        far.into_iter().for_each(|row| self.block(row, now));
        near.into_iter().map(|row| row.id).collect()
    }

    fn block(&mut self, row: Row, now: Time) {
        if row.state != RowState::Blocked || row.next_retry_at <= Some(now) {
            let change = self.store.rules.block(&row, now);
            self.change(row, change, now);
        }
    }
}

fn has_waited(start: Time, now: Time) -> bool {
    start + BLOCKED_AFTER < now
}
