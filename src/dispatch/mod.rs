//! The one dispatch path: claim, load, render, send, settle.

mod alarm;
mod attempt;
mod credentials;
mod dead_token;
mod hints;
mod limiter;
mod load;
mod memory;
mod rate;
mod report;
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

pub use self::{
    alarm::Alarm,
    dead_token::TokenCleaner,
    hints::{Hint, Hints, Order},
    rate::Rate,
    settler::{Finished, settle_results},
    tasks::AttemptTasks,
};
use self::{
    attempt::Attempt,
    limiter::{Limiter, Permits},
    load::LoadedRow,
    memory::MemoryBudget,
};
use crate::{
    config::Config,
    destination::{Destination, Routing},
    message::Composer,
    metrics::{DestinationMetrics, Metrics},
    policy::{FailurePolicy, Queue},
    row::{Failure, Newness, OrderingKey, RowId, Time, between},
    store::{self, ClaimOutcome, Claimed, Cursor, Route, Selection, Store},
};

/// Rows that a poll looks at in a pause, for one to probe with and for those that have expired.
const PAUSED_PAGE: usize = 500;
/// Replies are read between groups of this many sends, so that a batch reuses the connections that they free.
const STARTED_TOGETHER: usize = 16;
/// A backlog costs MySQL less in few large claims than in one for each handful of replies.
const WAIT_PER_MISSING_PERMIT: Duration = Duration::from_micros(15);

/// What all destinations' dispatchers share.
pub struct Context {
    pub store: Arc<Store>,
    pub composer: Composer,
    pub routing: Routing,
    pub metrics: Arc<Metrics>,
    pub rate: Rate,
    pub token_cleaner: TokenCleaner,
    pub timeout: Duration,
    pub results: mpsc::Sender<Finished>,
    /// Ordering keys whose next row may be free to go.
    pub freed_keys: mpsc::Sender<OrderingKey>,
    /// A key's next row may have been missed, so every key needs a look.
    pub keys_lost: AtomicBool,
    /// When the open binlog stream began.
    pub binlog_since: Mutex<Option<Time>>,
    pub broken: Arc<Broken>,
    /// Once cancelled, nothing more is claimed and no send starts.
    pub stopping: CancellationToken,
    pub attempts: AttemptTasks,
}

impl Context {
    async fn start(self: Arc<Self>, attempts: Vec<(Attempt, Result<LoadedRow, Failure>)>) {
        for (count, (attempt, source)) in (1..).zip(attempts) {
            if source.is_ok() {
                self.stopping.run_until_cancelled(self.rate.turn()).await;
            }
            self.attempts.spawn(attempt.run(source));
            if count % STARTED_TOGETHER == 0 {
                tokio::task::yield_now().await;
            }
        }
    }
}

/// Statements that ran at the start, and that MySQL now refuses.
#[derive(Default)]
pub struct Broken {
    pub load: AtomicBool,
    pub poll: AtomicBool,
}

/// Sends one destination's rows.
pub struct Dispatcher {
    pub context: Arc<Context>,
    pub name: String,
    /// Its position in the routing.
    pub index: usize,
    pub limiter: Arc<Limiter>,
    pub alarm: Arc<Alarm>,
    pub hints: Hints,
    destination: Arc<dyn Destination>,
    metrics: Arc<DestinationMetrics>,
    memory: Arc<MemoryBudget>,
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
    ) -> Arc<Self> {
        let (alarm, metrics) = (Arc::<Alarm>::default(), context.metrics.destination(&name));
        let max_in_flight = config.dispatch.max_in_flight.get();
        let policy = FailurePolicy::new(max_in_flight, context.timeout, Instant::now());
        // Each has its own share, so that one which hangs cannot take the others'.
        let max_bytes = config.dispatch.max_bytes_in_flight.get() / config.destination_names().len();
        Arc::new(Self {
            limiter: Limiter::new(&name, policy, alarm.clone(), metrics.clone()),
            memory: MemoryBudget::new(max_bytes, max_in_flight),
            hints: Hints::default(),
            starting: Default::default(),
            context,
            name,
            index,
            alarm,
            destination,
            metrics,
        })
    }

    /// The routes that may have pending rows for this destination.
    pub async fn routes(&self) -> store::Result<Vec<Route>> {
        let mut routes = self.context.store.routes(&["", &self.name]).await?;
        routes.retain(|route| self.context.routing.owner(route.0.as_deref()) == self.index);
        Ok(routes)
    }

    /// Waits for permits for up to `wanted` rows. `None` once the relay is stopping.
    pub async fn permits(&self, queue: Queue, wanted: usize) -> Option<Permits> {
        let limit = self.limiter.ask(|policy, _| policy.concurrency_limit());
        let wanted = wanted.min(self.context.rate.batch());
        let permits = async {
            if queue == Queue::Hints {
                // New rows never wait for memory. Those that do not fit are left to the poller.
                return self.limiter.acquire(queue, wanted.min(self.memory.rows_in_all())).await;
            }
            let wanted = wanted.min(self.memory.rows_that_fit().await);
            let permits = self.limiter.acquire(queue, wanted).await;
            let missing = wanted.min(limit).saturating_sub(permits.count());
            if missing <= permits.count().max(STARTED_TOGETHER * 4) || self.limiter.next_probe().is_some() {
                return permits;
            }
            drop(permits);
            tokio::time::sleep(WAIT_PER_MISSING_PERMIT * missing as u32).await;
            self.limiter.acquire(queue, wanted).await
        };
        self.context.stopping.run_until_cancelled(permits).await
    }

    pub fn hint(&self, hints: impl IntoIterator<Item = Hint>) {
        if !self.hints.push(hints) {
            self.sweep();
        }
    }

    /// Makes up for hints that were lost.
    pub fn sweep(&self) {
        self.alarm.sweep();
        self.context.keys_lost.store(true, Relaxed);
    }

    /// Claims hinted rows until the relay stops. A batch is whatever came in during the last claim.
    pub async fn follow_hints(self: Arc<Self>) {
        while let Some(ready) = self.context.stopping.run_until_cancelled(self.hints.wait()).await
            && let Some(permits) = self.permits(Queue::Hints, ready).await
        {
            let prefers_newest = self.limiter.ask(FailurePolicy::prefers_newest);
            let hints =
                self.hints.take(permits.count(), if prefers_newest { Order::NewestFirst } else { Order::OldestFirst });
            match self.dispatch_ids(hints, permits, Newness::Unknown).await {
                Ok(missing) => {
                    if !self.hints.missed(missing) {
                        self.alarm.ring();
                    }
                }
                // The poller reports the error, and sweeps until it succeeds.
                Err(_) => self.sweep(),
            }
        }
    }

    /// Returns the hints whose rows were locked or not visible.
    pub async fn dispatch_ids(
        self: &Arc<Self>,
        mut hints: Vec<Hint>,
        permits: Permits,
        newness: Newness,
    ) -> store::Result<Vec<Hint>> {
        let ids: Vec<_> = hints.iter().map(|hint| hint.id.clone()).collect();
        let commits = hints.iter().filter_map(|hint| Some((&hint.id, hint.committed_at?))).collect();
        let outcome = self.dispatch(Selection::Ids(&ids), permits, newness, &commits).await?;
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
        newness: Newness,
    ) -> store::Result<Polled> {
        let limit = if self.limiter.next_probe().is_some() { PAUSED_PAGE } else { permits.count().max(1) };
        let outcome = self.dispatch(Selection::Due { route, after, limit }, permits, newness, &HashMap::new()).await?;
        self.hint(outcome.contended.into_iter().map(Hint::polled));
        Ok(Polled { cursor: outcome.cursor, expired_any: !outcome.settled.is_empty() })
    }

    async fn dispatch(
        self: &Arc<Self>,
        selection: Selection<'_>,
        mut permits: Permits,
        newness: Newness,
        commits: &HashMap<&RowId, Time>,
    ) -> store::Result<ClaimOutcome> {
        let newness = |id: &RowId| commits.get(id).copied().map_or(newness, Newness::CommittedAt);
        let claim = self.context.store.claim(selection, permits.count(), newness).await?;
        // The load runs while the commit waits for the disk.
        let ids = claim.ids();
        let (outcome, mut loaded) = tokio::join!(claim.commit(), self.load(&ids));
        let mut outcome = outcome?;

        let attempt = |claimed: Claimed| {
            let (source, committed_at) = (loaded.take(&claimed.row.id), commits.get(&claimed.row.id).copied());
            (
                Attempt {
                    dispatcher: self.clone(),
                    claimed,
                    committed_at,
                    permit: permits.take_one(),
                    answered_at: None,
                },
                source,
            )
        };
        let attempts = outcome.claimed.drain(..).map(attempt).collect();
        let starting = self.starting[permits.queue as usize].clone();
        drop(permits);
        // The next claim runs while these start, but no later one.
        let starting = starting.lock_owned().await;
        self.context.attempts.spawn(self.context.clone().start(attempts).map(|()| drop(starting)));

        for (row, settlement) in &outcome.settled {
            self.report(row, settlement, commits.get(&row.id).copied());
        }
        if let Some((id, error)) = outcome.refused.iter().next() {
            let (row, rows) = (id.printable(), outcome.refused.len());
            tracing::error!(%row, rows, %error, "cannot claim rows; check the table's constraints and triggers");
        }
        self.hint(outcome.alone.drain(..).map(Hint::alone));
        if let Some(due) = outcome.next_due {
            self.wake_poller_at(due);
        }
        Ok(outcome)
    }

    pub fn wake_poller_at(&self, time: Time) {
        self.alarm.wake_at(Instant::now() + between(self.context.store.now(), time));
    }
}
