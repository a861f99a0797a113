//! The one dispatch path: claim, load, render, send, settle.

mod attempt;
mod batch;
mod claim_size;
mod credentials;
mod dead_token;
mod hints;
mod hold;
mod limiter;
mod load;
mod log_limit;
mod memory;
mod poll_trigger;
mod rate;
mod refusals;
mod report;
mod run;
mod settler;
mod tasks;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::{
    claim_size::ClaimSizer,
    hold::{Hold, Unattempted},
    limiter::{Limiter, Permits},
    log_limit::LogLimit,
    memory::MemoryBudget,
    run::{Run, RunRow},
};
pub use self::{
    dead_token::TokenCleaner,
    hints::{Hint, Hints, Missed, Order},
    hold::Holds,
    poll_trigger::PollTrigger,
    rate::Rate,
    refusals::Refusals,
    settler::{Finished, settle_results},
    tasks::AttemptTasks,
};
use crate::{
    config::Config,
    destination::{Destination, Routing},
    message::MessageBuilder,
    metrics::{DestinationMetrics, Metrics},
    policy::{FailurePolicy, Queue},
    row::{CommitTime, Fault, Row, RowId, Time, between},
    store::{self, ClaimOutcome, Claimed, Cursor, Route, Store, Successor},
};

/// Rows that a poll looks at in a pause, for one to probe with and for those that have expired.
const PROBING_PAGE: usize = 500;
/// Rows under a name that is not spelt as a destination's are found this much later at most.
const ROUTES_LAST: Duration = Duration::from_secs(1);
/// A backlog costs MySQL less in few large claims than in one for each handful of replies.
const WAIT_PER_MISSING_PERMIT: Duration = Duration::from_micros(15);
const FEW_PERMITS: usize = 64;

/// What all destinations' dispatchers share.
pub struct Context {
    pub store: Arc<Store>,
    pub message_builder: MessageBuilder,
    pub routing: Routing,
    pub metrics: Arc<Metrics>,
    pub rate: Rate,
    pub token_cleaner: TokenCleaner,
    pub timeout: Duration,
    pub results: mpsc::Sender<Finished>,
    /// Ordering keys' next rows, which may be free to go.
    pub successors: mpsc::Sender<Successor>,
    /// A key's next row may have been missed, so every key needs a look.
    pub keys_lost: AtomicBool,
    /// When the open binlog stream began.
    pub binlog_since: Mutex<Option<Time>>,
    /// When it last had a row of the outbox.
    pub last_announcement: Mutex<Option<Time>>,
    pub refusals: Refusals,
    /// When this configuration came into use.
    pub started_at: Time,
    /// Once cancelled, nothing more is claimed and no send starts.
    pub stopping: CancellationToken,
    pub attempts: AttemptTasks,
    pub holds: Holds,
}

/// Sends one destination's rows.
pub struct Dispatcher {
    pub context: Arc<Context>,
    pub name: String,
    /// Its position in the routing.
    pub index: usize,
    pub limiter: Arc<Limiter>,
    pub poll_trigger: Arc<PollTrigger>,
    pub hints: Hints,
    /// By `dispatch.paused`. Then nothing is claimed for it.
    pub is_paused: bool,
    /// Until the last reload.
    was_paused: bool,
    pub destination: Arc<dyn Destination>,
    pub metrics: Arc<DestinationMetrics>,
    log_limit: LogLimit,
    memory: Arc<MemoryBudget>,
    claim_sizer: ClaimSizer,
    /// For each queue, held while a batch's sends are being started.
    starting: [Arc<tokio::sync::Mutex<()>>; 2],
}

/// What a claim along the due index found.
pub struct Polled {
    pub cursor: Option<Cursor>,
    pub expired_any: bool,
}

impl Dispatcher {
    pub fn new(
        context: Arc<Context>,
        index: usize,
        name: String,
        destination: Arc<dyn Destination>,
        config: &Config,
        before_reload: Option<&Self>,
    ) -> Arc<Self> {
        let (poll_trigger, metrics) = (Arc::<PollTrigger>::default(), context.metrics.destination(&name));
        let max_in_flight = config.dispatch.max_in_flight.get();
        let policy = FailurePolicy::new(max_in_flight, context.timeout, Instant::now());
        // Each has its own share, so that one which hangs cannot take the others'.
        let max_bytes = config.dispatch.max_bytes_in_flight.get() / config.destination_names().len();
        let limiter = Limiter::new(&name, policy, poll_trigger.clone(), metrics.clone());
        if let Some(failure) = before_reload.and_then(|earlier| earlier.limiter.outage()) {
            // The reload may have fixed it, so the next probe comes at once, whatever wait was asked for.
            limiter.checked(&Err(failure.blame(Fault::Destination).retry_after(None)));
        }
        Arc::new(Self {
            limiter,
            was_paused: before_reload.is_some_and(|earlier| earlier.is_paused),
            memory: MemoryBudget::new(max_bytes, max_in_flight),
            claim_sizer: ClaimSizer::new(
                config.dispatch.hold.map_or(destination.default_hold(), |hold| *hold),
                context.rate.batch(),
                destination.batches().is_some(),
            ),
            hints: Hints::default(),
            starting: Default::default(),
            is_paused: config.is_paused(&name),
            log_limit: LogLimit::default(),
            context,
            name,
            index,
            poll_trigger,
            destination,
            metrics,
        })
    }

    /// The routes that may have pending rows for this destination.
    pub async fn routes(&self, must_be_fresh: bool) -> store::Result<Vec<Route>> {
        let now = Instant::now();
        let fresh_since = now.checked_sub(ROUTES_LAST).filter(|_| !must_be_fresh).unwrap_or(now);
        let mut routes = self.context.store.routes(&["", &self.name], fresh_since).await?;
        routes.retain(|route| self.context.routing.owner(route.0.as_deref()) == self.index);
        Ok(routes)
    }

    /// Waits for permits for up to `wanted` rows. `None` once the relay is stopping.
    pub async fn permits(&self, queue: Queue, wanted: usize) -> Option<Permits> {
        let limit = self.limiter.ask(|policy, _| policy.concurrency_limit());
        let wanted = wanted.min(self.context.rate.batch()).min(self.claim_sizer.most_runs());
        let permits = async {
            if queue == Queue::Hints {
                // New rows never wait for memory. Those that do not fit are left to the poller.
                return self.limiter.acquire(queue, wanted.min(self.memory.rows_in_all())).await;
            }
            let wanted = wanted.min(self.memory.rows_that_fit().await);
            let permits = self.limiter.acquire(queue, wanted).await;
            let missing = wanted.min(limit).saturating_sub(permits.count());
            if missing <= permits.count().max(FEW_PERMITS) || self.limiter.next_probe().is_some() {
                return permits;
            }
            drop(permits);
            tokio::time::sleep(WAIT_PER_MISSING_PERMIT * missing as u32).await;
            self.limiter.acquire(queue, wanted).await
        };
        self.context.stopping.run_until_cancelled(permits).await
    }

    pub fn hint(&self, hints: impl IntoIterator<Item = Hint>) {
        if !self.is_paused
            && let Some(dropped) = self.hints.push(hints)
        {
            self.request_sweep(dropped);
        }
    }

    /// Makes up for hints that were lost.
    pub fn request_sweep(&self, missed: Missed) {
        self.poll_trigger.request_sweep();
        self.context.keys_lost.fetch_or(missed == Missed::AnyRows, Relaxed);
    }

    /// Claims hinted rows until the relay stops. A batch is whatever came in during the last claim.
    pub async fn follow_hints(self: Arc<Self>) {
        while let Some(ready) = self.context.stopping.run_until_cancelled(self.hints.wait()).await
            && let Some(permits) = self.permits(Queue::Hints, ready).await
        {
            let prefers_newest = self.limiter.ask(FailurePolicy::prefers_newest);
            let hints =
                self.hints.take(permits.count(), if prefers_newest { Order::NewestFirst } else { Order::OldestFirst });
            match self.dispatch_ids(hints, permits, CommitTime::Unknown).await {
                Ok(missing) => {
                    if !self.hints.missed(missing) {
                        tracing::debug!(destination = %self.name, "ids that stay locked are left to the poller");
                        self.poll_trigger.poll_soon();
                    }
                }
                // The poller reports the error, and sweeps until it succeeds.
                Err(_) => self.request_sweep(Missed::AnyRows),
            }
        }
    }

    /// Returns the hints whose rows were locked or not visible.
    pub async fn dispatch_ids(
        self: &Arc<Self>,
        mut hints: Vec<Hint>,
        permits: Permits,
        commit_time: CommitTime,
    ) -> store::Result<Vec<Hint>> {
        let ids: Vec<_> = hints.iter().map(|hint| hint.id.clone()).collect();
        let commits = hints.iter().filter_map(|hint| Some((&hint.id, hint.committed_at?))).collect();
        let outcome = self.dispatch(&ids, permits, commit_time, &commits).await?;
        let mut seen: HashSet<_> = outcome.seen.iter().collect();
        for id in &outcome.contended {
            seen.remove(id);
        }
        hints.retain(|hint| !seen.contains(&hint.id));
        Ok(hints)
    }

    pub async fn dispatch_due(
        self: &Arc<Self>,
        route: &Route,
        after: &Cursor,
        permits: Permits,
        commit_time: CommitTime,
    ) -> store::Result<Polled> {
        let limit = if self.limiter.next_probe().is_some() { PROBING_PAGE } else { permits.count().max(1) };
        let (ids, cursor) = self.context.store.due_page(route, after, limit).await?;
        if ids.is_empty() {
            return Ok(Polled { cursor, expired_any: false });
        }
        let outcome = self.dispatch(&ids, permits, commit_time, &HashMap::new()).await?;
        self.hint(outcome.contended.into_iter().map(Hint::polled));
        Ok(Polled { cursor, expired_any: !outcome.settled.is_empty() })
    }

    async fn dispatch(
        self: &Arc<Self>,
        ids: &[RowId],
        mut permits: Permits,
        commit_time: CommitTime,
        commits: &HashMap<&RowId, Time>,
    ) -> store::Result<ClaimOutcome> {
        let context = &self.context;
        let commits_first = context.holds.writes_fail();
        // A probe's claim locks a whole page of rows.
        let limit = if commits_first || permits.is_for_probing() { Duration::ZERO } else { self.claim_sizer.hold() };
        let mut locked_rows = if limit.is_zero() { None } else { self.claim_sizer.reserve(permits.count()).await };
        let (hold, mut guard) = context.join_hold(limit, permits.count()).await?;

        let commit_time = |id: &RowId| commits.get(id).copied().map_or(commit_time, CommitTime::CommittedAt);
        let why_untried = |row: &Row| {
            self.why_untried(row.expiry(context.store.rules.policies.unloaded.ttl), commits.get(&row.id).copied())
        };
        let capacity = self.claim_sizer.capacity(permits.count(), hold.time_left());
        let claimed = guard.claim(ids, capacity, commit_time, why_untried).await;
        let mut outcome = match claimed {
            Ok(outcome) => outcome,
            Err(error) => return Err(hold.lose(guard, error)),
        };
        self.claim_sizer.claimed(&outcome);
        let (asked, locked, runs) = (ids.len(), outcome.seen.len(), outcome.runs.len());
        tracing::debug!(destination = %self.name, queue = ?permits.queue, asked, locked, runs, hold = ?limit, "claimed");
        let claimed_runs = std::mem::take(&mut outcome.runs);
        let mut add_run = |run: &Vec<Arc<Claimed>>| {
            let share = locked_rows.as_mut().and_then(|all| all.split(run.len().min(all.num_permits())));
            hold.add_run(if self.destination.batches().is_some() { run } else { &run[..1] }, share)
        };
        let numbers: Vec<_> = claimed_runs.iter().map(&mut add_run).collect();
        hold.add_unattempted(outcome.settled.iter().cloned().map(|(row, settlement)| Unattempted {
            dispatcher: self.clone(),
            committed_at: commits.get(&row.id).copied(),
            row,
            settlement,
        }));
        drop((guard, locked_rows));
        if commits_first {
            hold.committed().await?;
        }

        // On a connection of its own, so that a slow query cannot stretch the hold.
        let ids: Vec<_> = claimed_runs.iter().flatten().map(|claimed| claimed.row.id.clone()).collect();
        let mut batch = self.load(&ids).await;
        let mut run_row = |claimed: Arc<Claimed>| RunRow {
            loaded: batch.take(&claimed.row.id),
            committed_at: commits.get(&claimed.row.id).copied(),
            claimed,
        };
        let run = |(rows, number): (Vec<_>, usize)| Run {
            dispatcher: self.clone(),
            hold: hold.clone(),
            number,
            permit: permits.take_one(),
            rows: rows.into_iter().map(&mut run_row).collect(),
        };
        let runs = claimed_runs.into_iter().zip(numbers).map(run).collect();
        let starting = self.starting[permits.queue as usize].clone();
        drop(permits);
        // The next claim runs while these start, but no later one.
        let starting = starting.lock_owned().await;
        context.attempts.spawn(context.clone().start(runs).map(|()| drop(starting)));

        self.hint(outcome.alone.drain(..).map(Hint::alone));
        if let Some(due) = outcome.next_due {
            self.wake_poller_at(due);
        }
        Ok(outcome)
    }

    /// What kept a row from its first try until `expiry`, as far as this relay can tell.
    fn why_untried(&self, expiry: Option<Time>, committed_at: Option<Time>) -> &'static str {
        if expiry <= committed_at {
            "it was past its TTL when it was committed"
        } else if expiry <= Some(self.context.started_at) && self.was_paused {
            "the destination was paused"
        } else if expiry <= Some(self.context.started_at) {
            "it was past its TTL when this relay started or reloaded"
        } else if self.limiter.outage().is_some() || self.limiter.next_probe().is_some() {
            "the destination was down"
        } else {
            "it waited behind other rows or for a lock, or was written late"
        }
    }

    pub fn wake_poller_at(&self, time: Time) {
        self.poll_trigger.wake_at(Instant::now() + between(self.context.store.now(), time));
    }
}
