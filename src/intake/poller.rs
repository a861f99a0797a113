//! Finds one destination's due rows, and the new rows that the binlog did not bring.
//!
//! Four scans along the due index take turns, a batch each, so that none starves another:
//!
//! - `oldest` claims due rows from the start;
//! - `recent`, while that one works off a backlog, claims those that have just come due;
//! - `ahead` looks for rows with a head start among those that are not due, a page a poll;
//! - `newest`, while that one is under way, looks where rows that were just written would be.
//!
//! `recent` and `newest` start afresh at each poll, or they would sink into the backlog themselves.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    dispatch::{Dispatcher, Hint},
    logging::LogOnChange,
    policy::Queue,
    row::{CommitTime, RowId, Time},
    store::{self, Cursor, Route},
};

const SWEEP_PAGE: usize = 1000;
/// Retries that come due close together share a poll.
const SHORTEST_GAP: Duration = Duration::from_millis(10);
const SHORTEST_GAP_WHEN_BUSY: Duration = Duration::from_millis(200);
/// For due rows that a poll had to skip or leave, whatever the interval.
const LONGEST_GAP_WITH_DUE_ROWS: Duration = Duration::from_secs(1);
const GAP_AFTER_AN_ERROR: Duration = Duration::from_millis(250);
/// A row's times are set before its commit. `recent` and `newest` start this much early.
const COMMIT_SLACK: Duration = Duration::from_secs(2);
/// `oldest` goes back to the start this often, for rows that it had to skip.
const LONGEST_PASS: Duration = Duration::from_secs(10);

pub struct Poller {
    dispatcher: Arc<Dispatcher>,
    interval: Duration,
    routes: HashMap<Route, Scans>,
    commit_time: CommitTime,
    polled_at: Instant,
    next_poll: Instant,
}

/// A scan that is `None` has reached its end.
struct Scans {
    oldest: Option<Cursor>,
    oldest_since: Instant,
    recent: Option<Cursor>,
    ahead: Sweep,
    newest: Sweep,
    /// A whole sweep was asked for, and has yet to begin.
    sweep_wanted: bool,
    /// `oldest` waits for the next poll.
    resting: bool,
    last_poll: Time,
}

#[derive(Default)]
struct Sweep {
    cursor: Option<Cursor>,
    found: VecDeque<RowId>,
    /// It goes on to the end, even through pages with nothing to claim.
    thorough: bool,
    /// It waits for the next poll.
    resting: bool,
}

impl Sweep {
    fn from(time: Time, thorough: bool) -> Self {
        Self { cursor: Some(Cursor::at(time)), thorough, ..Self::default() }
    }

    fn is_done(&self) -> bool {
        self.cursor.is_none() && self.found.is_empty()
    }
}

impl Poller {
    pub fn new(dispatcher: Arc<Dispatcher>, interval: Duration) -> Self {
        dispatcher.poll_trigger.request_sweep();
        let now = Instant::now();
        Self {
            dispatcher,
            interval,
            routes: HashMap::new(),
            commit_time: CommitTime::Unknown,
            polled_at: now,
            next_poll: now,
        }
    }

    /// Runs until the relay stops.
    pub async fn run(mut self) {
        let context = self.dispatcher.context.clone();
        let mut logged = LogOnChange::default();
        while !context.stopping.is_cancelled() {
            let error = self.work().await.err();
            context.refusals.poll.record(error.as_ref());
            let Some(error) = error else {
                logged.clear();
                continue;
            };
            if logged.is_new(&error) {
                tracing::error!(destination = self.dispatcher.name, %error, "the poll failed");
            }
            context.store.reinspect_after(&error).await;
            self.routes.clear();
            self.dispatcher.poll_trigger.request_sweep();
            context.stopping.run_until_cancelled(tokio::time::sleep(GAP_AFTER_AN_ERROR)).await;
        }
    }

    /// One poll, the scans that it starts, and the wait for the next.
    async fn work(&mut self) -> store::Result<()> {
        self.poll().await?;
        let dispatcher = self.dispatcher.clone();
        let stopping = &dispatcher.context.stopping;
        while !stopping.is_cancelled() && self.step().await? {
            let is_triggered = dispatcher.poll_trigger.is_due() && self.polled_at.elapsed() >= SHORTEST_GAP_WHEN_BUSY;
            if is_triggered || Instant::now() >= self.next_poll {
                return Ok(());
            }
        }
        let next_probe = dispatcher.limiter.next_probe().filter(|instant| *instant > self.polled_at);
        let latest = next_probe.map_or(self.next_poll, |instant| instant.min(self.next_poll));
        let seconds = dispatcher.poll_trigger.next(latest).saturating_duration_since(Instant::now()).as_secs();
        tracing::debug!(destination = %dispatcher.name, seconds, "the poller rests");
        let rest = async {
            tokio::time::sleep_until((self.polled_at + SHORTEST_GAP.min(self.interval)).into()).await;
            dispatcher.poll_trigger.wait(latest).await;
        };
        stopping.run_until_cancelled(rest).await;
        Ok(())
    }

    /// Looks, without locking, at what each route holds, and starts the scans that have something to find.
    pub async fn poll(&mut self) -> store::Result<()> {
        let dispatcher = &self.dispatcher;
        let store = &dispatcher.context.store;
        tracing::debug!(destination = %dispatcher.name, "the poller looks");
        self.polled_at = Instant::now();
        self.next_poll = self.polled_at + self.interval;
        let (sweep_wanted, now) = (dispatcher.poll_trigger.reset(), store.now());

        let routes = dispatcher.routes(sweep_wanted).await?;
        self.routes.retain(|route, _| routes.contains(route));
        let mut due = None;
        for route in routes {
            let bounds = store.due_bounds(&route, now).await?;
            due = due.into_iter().chain(bounds.due).reduce(|a: (Time, Time), b| (a.0.min(b.0), a.1.max(b.1)));
            let scans = self.routes.entry(route).or_insert_with(|| Scans::new(now));
            scans.sweep_wanted |= sweep_wanted;
            scans.restart(now, bounds.due.is_some(), bounds.upcoming.is_some(), store.rules.head_start);
            if bounds.due.is_some() {
                self.next_poll = self.next_poll.min(self.polled_at + LONGEST_GAP_WITH_DUE_ROWS);
            }
            if let Some(upcoming) = bounds.upcoming {
                dispatcher.wake_poller_at(upcoming);
            }
        }
        self.commit_time = self.commit_time.after_poll(now, due);
        Ok(())
    }

    /// Gives each scan a turn. Returns whether any did something.
    async fn step(&mut self) -> store::Result<bool> {
        let mut busy = false;
        for (route, scans) in &mut self.routes {
            let scanner = RouteScanner { dispatcher: &self.dispatcher, route, commit_time: self.commit_time };
            // New rows first: in a pause they make the better probe.
            busy |= scanner.continue_sweep(&mut scans.newest).await?;
            busy |= scanner.continue_sweep(&mut scans.ahead).await?;
            let is_probing = self.dispatcher.limiter.next_probe().is_some();
            if scans.recent.is_some() {
                scanner.claim_due(&mut scans.recent).await?;
                scans.recent.take_if(|_| is_probing);
                busy = true;
            }
            if scans.oldest.is_some() && !scans.resting {
                // In a pause it only expires rows, so it goes on only while it finds some.
                scans.resting = !scanner.claim_due(&mut scans.oldest).await? && is_probing;
                busy = true;
            }
        }
        Ok(busy)
    }
}

impl Scans {
    fn new(now: Time) -> Self {
        let (oldest, recent, ahead, newest) = Default::default();
        Self {
            oldest,
            oldest_since: Instant::now(),
            recent,
            ahead,
            newest,
            sweep_wanted: false,
            resting: false,
            last_poll: now,
        }
    }

    fn restart(&mut self, now: Time, any_due: bool, any_upcoming: bool, head_start: Duration) {
        let just_before = std::mem::replace(&mut self.last_poll, now) - COMMIT_SLACK;
        if self.oldest.is_some() && any_due {
            self.recent = Some(Cursor::at(just_before));
        }
        if self.oldest.is_none() || !any_due || self.oldest_since.elapsed() > LONGEST_PASS {
            (self.oldest, self.oldest_since) = (any_due.then(Cursor::default), Instant::now());
        }
        self.resting = false;

        if !any_upcoming {
            (self.ahead, self.newest, self.sweep_wanted) = Default::default();
        } else if self.ahead.is_done() || (self.sweep_wanted && !self.ahead.thorough) {
            self.ahead = Sweep::from(now, std::mem::take(&mut self.sweep_wanted));
        } else {
            self.newest = Sweep::from(just_before + head_start, false);
        }
        self.ahead.resting = false;
    }
}

struct RouteScanner<'a> {
    dispatcher: &'a Arc<Dispatcher>,
    route: &'a Route,
    commit_time: CommitTime,
}

impl RouteScanner<'_> {
    /// Returns whether it expired or held a row.
    async fn claim_due(&self, cursor: &mut Option<Cursor>) -> store::Result<bool> {
        let Some((after, permits)) = cursor.take().zip(self.dispatcher.permits(Queue::Poller, usize::MAX).await) else {
            return Ok(false);
        };
        let polled = self.dispatcher.dispatch_due(self.route, &after, permits, self.commit_time).await?;
        *cursor = polled.cursor;
        Ok(polled.expired_any)
    }

    /// Returns whether it did something.
    async fn continue_sweep(&self, sweep: &mut Sweep) -> store::Result<bool> {
        if sweep.resting || sweep.is_done() {
            return Ok(false);
        }
        if self.dispatcher.limiter.next_probe().is_some_and(|instant| instant > Instant::now()) {
            // The end of the pause asks for a whole sweep.
            *sweep = Sweep::default();
            return Ok(false);
        }
        if let Some(after) = sweep.cursor.as_ref().filter(|_| sweep.found.is_empty()) {
            let swept = self.dispatcher.context.store.sweep_page(self.route, after, SWEEP_PAGE).await?;
            sweep.resting = swept.found.is_empty() && swept.cursor.is_some() && !sweep.thorough;
            (sweep.found, sweep.cursor) = (swept.found.into(), swept.cursor);
            if let Some(lease_end) = swept.first_lease_end {
                self.dispatcher.wake_poller_at(lease_end);
            }
        }
        if sweep.found.is_empty() {
            return Ok(true);
        }
        let permits = self.dispatcher.permits(Queue::Poller, sweep.found.len()).await;
        let Some(permits) = permits.filter(|permits| permits.count() > 0) else { return Ok(false) };
        let hints = sweep.found.drain(..permits.count()).map(Hint::polled).collect();
        // What is locked now is most likely another relay's. If not, the next sweep finds it.
        self.dispatcher.dispatch_ids(hints, permits, self.commit_time).await?;
        Ok(true)
    }
}
