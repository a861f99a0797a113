//! Keeps a claim's transaction open while its rows are being sent, so that a row which is answered quickly is written
//! only once. The limit is hard: when it comes, the other rows get a lease and the transaction commits.
//!
//! Claims that come close together share a transaction, so a few connections serve any commit rate.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMappedMutexGuard, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{Context, Dispatcher, Finished};
use crate::{
    row::{Row, Settlement, Time},
    store::{self, ClaimTransaction, Claimed},
};

const MOST_OPEN: usize = 3;
/// A transaction takes further claims for this long. Each commit costs MySQL as much as many rows.
const GATHER: Duration = Duration::from_millis(10);
/// So many runs need most of a hold on a busy server, so their claim would rather wait for a new transaction.
const LARGE_CLAIM: usize = 32;
/// The server ends a silent session after 5 s, as when the relay was frozen, and its locks are then gone.
const LOCKS_LAST: Duration = Duration::from_secs(3);

/// A long run's results are written so many at a time while it goes on, because its key waits for the commit.
const WRITTEN_AHEAD: usize = 32;

/// The relay's open holds.
pub struct Holds {
    slots: Arc<Semaphore>,
    newest: Mutex<Option<Arc<Hold>>>,
    /// A server that locks but does not write would let rows be sent with no trace.
    writes_fail: AtomicBool,
}

pub struct Hold {
    began: Instant,
    limit: Duration,
    /// Taken for the commit.
    transaction: Arc<tokio::sync::Mutex<Option<ClaimTransaction>>>,
    state: Mutex<State>,
    changed: Notify,
    ended: CancellationToken,
}

#[derive(Default)]
struct State {
    phase: Phase,
    runs: Vec<RunState>,
    unfinished_runs: usize,
    results: Vec<Finished>,
    /// How many of the results are written, and how many are to be written now.
    written: usize,
    to_write: usize,
    unattempted: Vec<Unattempted>,
    /// The next rows of an ordering key wait for this commit.
    has_keys: bool,
}

#[derive(Default)]
enum Phase {
    #[default]
    Open,
    Committing,
    Committed,
    Lost(store::Error),
}

struct RunState {
    /// The rows that are being sent, or are about to be. They get a lease if the hold ends.
    unanswered: VecDeque<Arc<Claimed>>,
    answers: usize,
    locked_rows: Option<OwnedSemaphorePermit>,
}

/// A row that was expired or held, to be reported once that is committed.
pub struct Unattempted {
    pub dispatcher: Arc<Dispatcher>,
    pub row: Row,
    pub settlement: Settlement,
    pub committed_at: Option<Time>,
}

/// While it lives, the transaction is one claim's, and does not commit.
pub type TransactionGuard = OwnedMappedMutexGuard<Option<ClaimTransaction>, ClaimTransaction>;

impl Default for Holds {
    fn default() -> Self {
        Self { slots: Semaphore::new(MOST_OPEN).into(), newest: Mutex::default(), writes_fail: false.into() }
    }
}

impl Holds {
    /// Whether sends must wait for their leases' commit.
    pub fn writes_fail(&self) -> bool {
        self.writes_fail.load(Relaxed)
    }
}

impl Context {
    /// An open transaction, or a new one that commits after `limit` at the latest.
    pub(super) async fn join_hold(
        self: &Arc<Self>,
        limit: Duration,
        runs: usize,
    ) -> store::Result<(Arc<Hold>, TransactionGuard)> {
        let Holds { slots, newest, .. } = &self.holds;
        let gather = GATHER.min(limit / 2);
        let latest_start = if runs >= LARGE_CLAIM { gather } else { limit / 2 };
        let longest_age = if slots.available_permits() > 0 { gather } else { latest_start };
        let shared = newest.lock().clone().filter(|hold| hold.began.elapsed() < longest_age);
        if let Some(hold) = shared
            && let Ok(guard) = OwnedMutexGuard::try_map(hold.transaction.clone().lock_owned().await, Option::as_mut)
            && hold.began.elapsed() < latest_start
            && hold.protects_its_rows()
        {
            return Ok((hold, guard));
        }
        let slot = slots.clone().acquire_owned().await;
        let (transaction, begun) = (Arc::<tokio::sync::Mutex<_>>::default(), self.store.begin_claims().await?);
        let guard =
            OwnedMutexGuard::map(transaction.clone().lock_owned().await, |place: &mut Option<_>| place.insert(begun));
        let hold = Arc::new(Hold {
            began: Instant::now(),
            limit,
            transaction,
            state: Mutex::default(),
            changed: Notify::new(),
            ended: CancellationToken::new(),
        });
        if !limit.is_zero() {
            *newest.lock() = Some(hold.clone());
        }
        let (context, to_commit) = (self.clone(), hold.clone());
        self.attempts.spawn(async move {
            to_commit.commit_when_ready(&context).await;
            drop(slot);
        });
        Ok((hold, guard))
    }
}

impl Hold {
    pub fn time_left(&self) -> Duration {
        self.limit.saturating_sub(self.began.elapsed())
    }

    /// Returns the run's number. `locked_rows` is given back when the run or the hold ends.
    pub fn add_run(&self, first_rows: &[Arc<Claimed>], locked_rows: Option<OwnedSemaphorePermit>) -> usize {
        let mut state = self.state.lock();
        state.has_keys |= first_rows[0].row.ordering_key.is_some();
        state.unfinished_runs += 1;
        state.runs.push(RunState { unanswered: first_rows.iter().cloned().collect(), answers: 0, locked_rows });
        state.runs.len() - 1
    }

    pub fn add_unattempted(&self, rows: impl IntoIterator<Item = Unattempted>) {
        self.state.lock().unattempted.extend(rows);
    }

    /// Moves a run on to its next row, unless the hold may end before that is answered.
    pub fn continue_run(&self, run: usize, next: &Arc<Claimed>, reply_time: Duration) -> bool {
        let mut state = self.state.lock();
        let has_time = matches!(state.phase, Phase::Open) && self.time_left() > reply_time * 2;
        if has_time {
            state.runs[run].unanswered.push_back(next.clone());
        }
        has_time
    }

    /// Whether the row of a send that starts now is locked or leased.
    pub fn protects_its_rows(&self) -> bool {
        match self.state.lock().phase {
            Phase::Open | Phase::Committing => self.began.elapsed() < LOCKS_LAST,
            Phase::Committed => true,
            Phase::Lost(_) => false,
        }
    }

    /// Gives the result back if it comes too late for the commit.
    pub fn answer(&self, run: usize, finished: Finished) -> Option<Finished> {
        let mut state = self.state.lock();
        if !matches!(state.phase, Phase::Open) {
            return Some(finished);
        }
        state.runs[run].unanswered.pop_front();
        state.runs[run].answers += 1;
        state.results.push(finished);
        if state.runs[run].answers.is_multiple_of(WRITTEN_AHEAD) {
            state.to_write = state.results.len();
            self.changed.notify_one();
        }
        None
    }

    /// Keeps a run's unanswered rows from getting a lease. Returns false if it is too late for that.
    pub fn leave_out_rest(&self, run: usize) -> bool {
        let mut state = self.state.lock();
        let is_open = matches!(state.phase, Phase::Open);
        if is_open {
            state.runs[run].unanswered.clear();
        }
        is_open
    }

    pub fn end_run(&self, run: usize) {
        let mut state = self.state.lock();
        if let Some(run) = state.runs.get_mut(run) {
            run.locked_rows = None;
        }
        state.unfinished_runs -= 1;
        if state.unfinished_runs == 0 {
            self.changed.notify_one();
        }
    }

    /// For a transaction that a claim's error has ended.
    pub fn lose(&self, _guard: TransactionGuard, error: store::Error) -> store::Error {
        self.state.lock().phase = Phase::Lost(error.clone());
        self.changed.notify_one();
        error
    }

    pub async fn committed(&self) -> store::Result<()> {
        self.ended.cancelled().await;
        match &self.state.lock().phase {
            Phase::Lost(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Returns the transaction once every row is answered or the limit has come, unless it is lost.
    async fn wait_until_ready(&self) -> store::Result<ClaimTransaction> {
        loop {
            let mut guard = self.transaction.lock().await;
            let (wake_at, results) = {
                let mut state = self.state.lock();
                let ready_after = match state.unfinished_runs {
                    0 if state.has_keys => Duration::ZERO,
                    0 => GATHER.min(self.limit / 2),
                    _ => self.limit,
                };
                if let Phase::Lost(error) = &state.phase {
                    *guard = None;
                    return Err(error.clone());
                }
                if let Some(transaction) = guard.take_if(|_| self.began.elapsed() >= ready_after) {
                    state.phase = Phase::Committing;
                    return Ok(transaction);
                }
                let unwritten = state.written..state.to_write;
                state.written = state.to_write;
                let results = state.results[unwritten].iter();
                let results: Vec<_> = results.map(|it| (it.claimed.clone(), it.settlement.change.clone())).collect();
                (self.began + ready_after, results)
            };
            if let Some(transaction) = guard.as_mut()
                && let Err(error) = transaction.write_ahead(&results).await
            {
                self.state.lock().phase = Phase::Lost(error);
                continue;
            }
            drop(guard);
            let _ = tokio::time::timeout_at(wake_at.into(), self.changed.notified()).await;
        }
    }

    async fn commit_when_ready(&self, context: &Context) {
        let transaction = self.wait_until_ready().await;
        let (results, unanswered, unattempted) = {
            let state = &mut *self.state.lock();
            let unanswered: Vec<_> = state.runs.drain(..).flat_map(|run| run.unanswered).collect();
            (std::mem::take(&mut state.results), unanswered, std::mem::take(&mut state.unattempted))
        };
        let answered = results.iter().map(|finished| (&*finished.claimed, Some(&finished.settlement.change)));
        let rows: Vec<_> = answered.chain(unanswered.iter().map(|claimed| (&**claimed, None))).collect();
        let committed = async { transaction?.commit(&rows).await }.await;
        if !rows.is_empty() || !unattempted.is_empty() {
            context.holds.writes_fail.store(committed.is_err(), Relaxed);
            if committed.is_ok() {
                context.refusals.write.record(None);
            }
        }
        self.state.lock().phase =
            committed.as_ref().map_or_else(|error| Phase::Lost(error.clone()), |_| Phase::Committed);
        self.ended.cancel();

        let row_count = rows.len();
        drop(unanswered);
        let unwritten = match committed {
            Ok(committed) => context.report_commit(committed, results, unattempted),
            Err(error) => {
                if !context.refusals.write.record(Some(&error)) {
                    tracing::error!(%error, rows = row_count, "a claim's commit failed; its results are written later");
                }
                // Keys whose rows were not sent have no result to free them.
                context.keys_lost.store(true, Relaxed);
                results
            }
        };
        for finished in unwritten {
            let _ = context.results.send(finished).await;
        }
    }
}
