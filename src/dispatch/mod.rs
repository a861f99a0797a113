//! The one dispatch path: claim, load, render, send, settle.

mod alarm;
mod attempt;
mod credentials;
mod dead_token;
mod gate;
mod hints;
mod load;
mod rate;
mod report;
mod settler;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::attempt::Attempt;
pub use self::{
    alarm::Alarm,
    dead_token::TokenCleaner,
    gate::{Gate, Lane, Room},
    hints::{Hint, Hints},
    rate::Rate,
    settler::{Finished, settle_results},
};
use crate::{
    destination::{Destination, Routing},
    message::Composer,
    metrics::{DestinationMetrics, Metrics},
    row::{Failure, Newness, OrderingKey, RowId, Source, Time, between},
    store::{self, ClaimOutcome, Claimed, Cursor, Route, Selection, Store},
};

/// Rows that a poll looks at in a pause, for one to probe with and for those that have expired.
const PAUSED_PAGE: usize = 500;
/// Replies are read between groups of this many sends, so that a batch reuses the connections that they free.
const STARTED_TOGETHER: usize = 16;
/// A backlog costs MySQL less in few large claims than in one for each handful of replies.
const WAIT_FOR_MORE_ROOM: Duration = Duration::from_millis(15);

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
    pub attempts: TaskTracker,
}

impl Context {
    async fn start(self: Arc<Self>, attempts: Vec<(Attempt, Result<Source, Failure>)>) {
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
    pub gate: Arc<Gate>,
    pub alarm: Arc<Alarm>,
    pub hints: Hints,
    destination: Arc<dyn Destination>,
    metrics: Arc<DestinationMetrics>,
    /// How many more tokens may be taken for dead because FCM says that they are another project's.
    mismatches_believed: AtomicU32,
    /// For each lane, held while a batch's sends are being started.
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
        max_in_flight: usize,
    ) -> Arc<Self> {
        let (alarm, metrics) = (Arc::<Alarm>::default(), context.metrics.destination(&name));
        let gate = Gate::new(&name, max_in_flight, alarm.clone(), metrics.clone());
        let (hints, mismatches_believed, starting) = Default::default();
        Arc::new(Self { context, name, index, gate, alarm, hints, destination, metrics, mismatches_believed, starting })
    }

    /// Waits for room for up to `wanted` rows. `None` once the relay is stopping.
    pub async fn room(&self, lane: Lane, wanted: usize) -> Option<Room> {
        let wanted = wanted.min(self.context.rate.batch()).min(self.gate.max_in_flight);
        let room = async {
            let room = self.gate.room(lane, wanted).await;
            if lane == Lane::Hints || room.size() >= wanted / 2 || self.gate.next_probe().is_some() {
                return room;
            }
            drop(room);
            tokio::time::sleep(WAIT_FOR_MORE_ROOM).await;
            self.gate.room(lane, wanted).await
        };
        self.context.stopping.run_until_cancelled(room).await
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
            && let Some(room) = self.room(Lane::Hints, ready).await
        {
            let hints = self.hints.take(room.size());

            match self.dispatch_ids(hints, room, Newness::Unknown).await {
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
        room: Room,
        newness: Newness,
    ) -> store::Result<Vec<Hint>> {
        let ids: Vec<_> = hints.iter().map(|hint| hint.id.clone()).collect();
        let commits = hints.iter().filter_map(|hint| Some((&hint.id, hint.committed_at?))).collect();
        let outcome = self.dispatch(Selection::Ids(&ids), room, newness, &commits).await?;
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
        room: Room,
        newness: Newness,
    ) -> store::Result<Polled> {
        let limit = if self.gate.next_probe().is_some() { PAUSED_PAGE } else { room.size().max(1) };
        let outcome = self.dispatch(Selection::Due { route, after, limit }, room, newness, &HashMap::new()).await?;
        self.hint(outcome.contended.into_iter().map(Hint::polled));
        Ok(Polled { cursor: outcome.cursor, expired_any: !outcome.settled.is_empty() })
    }

    async fn dispatch(
        self: &Arc<Self>,
        selection: Selection<'_>,
        mut room: Room,
        newness: Newness,
        commits: &HashMap<&RowId, Time>,
    ) -> store::Result<ClaimOutcome> {
        let newness = |id: &RowId| commits.get(id).copied().map_or(newness, Newness::CommittedAt);
        let claim = self.context.store.claim(selection, room.size(), newness).await?;
        // The load runs while the commit waits for the disk.
        let ids = claim.ids();
        let (outcome, mut loaded) = tokio::join!(claim.commit(), self.load(&ids));
        let mut outcome = outcome?;

        let attempt = |claimed: Claimed| {
            let (source, committed_at) = (loaded.take(&claimed.row.id), commits.get(&claimed.row.id).copied());
            (
                Attempt { dispatcher: self.clone(), claimed, committed_at, room: room.take_one(), answered_at: None },
                source,
            )
        };
        let attempts = outcome.claimed.drain(..).map(attempt).collect();
        let starting = self.starting[room.lane as usize].clone();
        drop(room);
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
