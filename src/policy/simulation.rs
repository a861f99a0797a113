//! A relay, its table and a receiver on a simulated clock. The policy and a row's life are the real ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{FailurePolicy, Grant, Judgement, Queue, Request, RowHistory, Suspect};
use crate::row::{Cause, Failure, Fault, Outcome, Policy, Row, RowId, RowState, Status, Time, after_attempt, between};

/// From taking permits to the rows' sends.
const CLAIM_TIME: Duration = Duration::from_millis(2);
const TICK: Duration = Duration::from_millis(50);
const LARGEST_BATCH: usize = 1000;

/// Takes the time and the row's number. Returns how long the reply takes, and what it is.
pub type Receiver = Box<dyn FnMut(Duration, usize) -> (Duration, Outcome)>;

pub struct Scenario {
    /// When each row is committed, in order.
    pub commits: Vec<Duration>,
    /// Whether the rows come as hints, as from the binlog, or only through the poller.
    pub is_hinted: bool,
    pub receiver: Receiver,
    pub retries: Policy,
    pub timeout: Duration,
    pub until: Duration,
    pub seed: u64,
}

/// What became of one row.
pub struct Trace {
    pub row: Row,
    pub committed_at: Duration,
    pub tries: Vec<Duration>,
    pub ended_at: Option<Duration>,
    pub is_token_cleared: bool,
}

pub struct Run {
    pub rows: Vec<Trace>,
    /// Each change of whether the destination counts as down.
    pub outages: Vec<(Duration, bool)>,
    pub limits: Vec<(Duration, usize)>,
}

impl Run {
    pub fn requests_between(&self, from: Duration, until: Duration) -> usize {
        self.rows.iter().flat_map(|trace| &trace.tries).filter(|at| (from..until).contains(*at)).count()
    }

    pub fn count(&self, status: Status) -> usize {
        self.rows.iter().filter(|trace| trace.row.status == Some(status)).count()
    }

    pub fn retries_spent(&self) -> u32 {
        self.rows.iter().map(|trace| trace.row.retry_count).sum()
    }
}

/// Runs the property for each seed, and names the one that fails.
pub fn for_seeds(count: u64, property: impl Fn(&mut Rng)) {
    for seed in 0..count {
        println!("seed {seed}");
        property(&mut Rng::with_seed(seed));
    }
}

/// Uniform on a logarithmic scale.
pub fn any_magnitude(rng: &mut Rng, range: Range<f64>) -> f64 {
    range.start * (range.end / range.start).powf(rng.f64())
}

/// Exponentially distributed, with a mean of 1.
pub fn exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

/// Commits at random times, `rate` a second on average.
pub fn stream(rng: &mut Rng, from: Duration, count: usize, rate: f64) -> Vec<Duration> {
    let mut at = from;
    let next = || {
        at += Duration::from_secs_f64(exponential(rng) / rate);
        at
    };
    std::iter::repeat_with(next).take(count).collect()
}

/// With three retries, a second apart, so that a wrong blame soon ends a row. It runs on for `rest` after the commits.
pub fn scenario(rng: &mut Rng, commits: Vec<Duration>, receiver: Receiver, rest: Duration) -> Scenario {
    let retries = Policy { backoff: vec![Duration::from_secs(1); 3], slow_lane: None, ttl: None };
    let until = commits.last().copied().unwrap_or_default() + rest;
    Scenario { commits, is_hinted: true, receiver, retries, timeout: Duration::from_secs(15), until, seed: rng.u64(..) }
}

enum Event {
    Commit(usize),
    Claimed(Queue, Vec<usize>),
    Reply(usize, Queue, Request, Outcome),
    Tick,
}

struct Simulation {
    scenario: Scenario,
    rng: Rng,
    epoch: Instant,
    now: Duration,
    policy: FailurePolicy,
    events: BTreeMap<(Duration, u64), Event>,
    event_count: u64,
    is_tick_planned: bool,
    is_claiming: [bool; 2],
    /// The rows that wait: those not yet tried, and all of them by their due time.
    new: BTreeSet<usize>,
    due: BTreeSet<(Duration, usize)>,
    suspects: Vec<(usize, Suspect, Failure)>,
    run: Run,
}

pub fn simulate(scenario: Scenario) -> Run {
    let epoch = Instant::now();
    let trace = |(number, at): (usize, &Duration)| Trace {
        row: Row::new(RowId::Integer(number as i128), Time::UNIX_EPOCH + *at),
        committed_at: *at,
        tries: Vec::new(),
        ended_at: None,
        is_token_cleared: false,
    };
    let rows = scenario.commits.iter().enumerate().map(trace).collect();
    let mut simulation = Simulation {
        rng: Rng::with_seed(scenario.seed),
        epoch,
        now: Duration::ZERO,
        policy: FailurePolicy::new(1500, scenario.timeout, epoch),
        events: BTreeMap::new(),
        event_count: 0,
        is_tick_planned: false,
        is_claiming: [false; 2],
        new: BTreeSet::new(),
        due: BTreeSet::new(),
        suspects: Vec::new(),
        run: Run { rows, outages: Vec::new(), limits: Vec::new() },
        scenario,
    };
    for (number, at) in simulation.scenario.commits.clone().into_iter().enumerate() {
        simulation.plan(at, Event::Commit(number));
    }
    while let Some(((at, _), event)) = simulation.events.pop_first()
        && at < simulation.scenario.until
    {
        simulation.now = at;
        simulation.handle(event);
    }
    simulation.run
}

impl Simulation {
    fn plan(&mut self, at: Duration, event: Event) {
        self.event_count += 1;
        self.events.insert((at, self.event_count), event);
    }

    fn instant(&self) -> Instant {
        self.epoch + self.now
    }

    fn handle(&mut self, event: Event) {
        let is_news = matches!(event, Event::Tick | Event::Reply(.., Ok(())));
        match event {
            Event::Commit(number) => {
                self.new.insert(number);
                self.due.insert((self.now, number));
            }
            Event::Claimed(queue, rows) => {
                self.is_claiming[queue as usize] = false;
                rows.into_iter().for_each(|number| self.send(queue, number));
            }
            Event::Reply(number, queue, request, outcome) => self.finish(number, queue, request, outcome),
            Event::Tick => self.tick(),
        }
        if is_news {
            self.judge_suspects();
        }
        self.claim(Queue::Hints);
        self.claim(Queue::Poller);
        if !std::mem::replace(&mut self.is_tick_planned, true) {
            self.plan(self.now + TICK, Event::Tick);
        }
    }

    fn tick(&mut self) {
        self.is_tick_planned = false;
        self.policy.tick(self.instant());
        if self.run.outages.last().is_some_and(|(_, is_down)| *is_down) != self.policy.is_down() {
            self.run.outages.push((self.now, self.policy.is_down()));
        }
        if self.run.limits.last().is_none_or(|(_, limit)| *limit != self.policy.concurrency_limit()) {
            self.run.limits.push((self.now, self.policy.concurrency_limit()));
        }
    }

    fn claim(&mut self, queue: Queue) {
        let prefers_newest = self.policy.prefers_newest(self.instant());
        let has_rows = match queue {
            // With no binlog, the relay looks the newest rows up while the destination is in trouble.
            Queue::Hints => !self.new.is_empty() && (self.scenario.is_hinted || prefers_newest),
            Queue::Poller => self.due.first().is_some_and(|(at, _)| *at <= self.now),
        };
        if self.is_claiming[queue as usize] || !has_rows {
            return;
        }
        let Some(grant) = self.policy.acquire(queue, LARGEST_BATCH, self.instant()) else { return };
        let rows: Vec<usize> = match queue {
            Queue::Hints if prefers_newest => self.new.iter().rev().take(grant.count).copied().collect(),
            Queue::Hints => self.new.iter().take(grant.count).copied().collect(),
            Queue::Poller => self.due.range(..(self.now, usize::MAX)).take(grant.count).map(|due| due.1).collect(),
        };
        for number in &rows {
            let row = &self.run.rows[*number].row;
            self.new.remove(number);
            self.due.remove(&(between(Time::UNIX_EPOCH, row.next_retry_at.unwrap_or(row.created_at)), *number));
        }
        self.policy.release(queue, Grant { count: grant.count - rows.len(), is_probe: false });
        self.is_claiming[queue as usize] = true;
        self.plan(self.now + CLAIM_TIME, Event::Claimed(queue, rows));
    }

    fn send(&mut self, queue: Queue, number: usize) {
        let row = &self.run.rows[number].row;
        let history = RowHistory::of(row, &self.scenario.retries, Time::UNIX_EPOCH + self.now, self.instant());
        let Some(request) = self.policy.start(queue, history, self.instant()) else {
            self.policy.release(queue, Grant { count: 1, is_probe: false });
            return self.settle(number, Err(Cause::NotStarted.because(Fault::Nobody, "")), self.now);
        };
        self.run.rows[number].tries.push(self.now);
        let (delay, outcome) = match (self.scenario.receiver)(self.now, number) {
            (delay, _) if delay > self.scenario.timeout => {
                (self.scenario.timeout, Err(Cause::Timeout.because(Fault::Overload, "")))
            }
            reply => reply,
        };
        self.plan(self.now + delay, Event::Reply(number, queue, request, outcome));
    }

    fn finish(&mut self, number: usize, queue: Queue, request: Request, outcome: Outcome) {
        let judgement = self.policy.finish(request, &outcome, self.instant());
        self.policy.release(queue, Grant { count: 1, is_probe: false });
        match (judgement, outcome) {
            (Judgement::Undecided(suspect), Err(failure)) => self.suspects.push((number, suspect, failure)),
            (Judgement::Failed(fault), Err(failure)) => self.settle(number, Err(failure.blame(fault)), self.now),
            (_, outcome) => self.settle(number, outcome, self.now),
        }
    }

    fn judge_suspects(&mut self) {
        for (number, suspect, failure) in std::mem::take(&mut self.suspects) {
            match self.policy.judge(&suspect, self.instant()) {
                Some(fault) => self.settle(number, Err(failure.blame(fault)), suspect.failed_at - self.epoch),
                None => self.suspects.push((number, suspect, failure)),
            }
        }
    }

    fn settle(&mut self, number: usize, outcome: Outcome, answered_at: Duration) {
        let trace = &mut self.run.rows[number];
        let answered_at = Time::UNIX_EPOCH + answered_at;
        let change = after_attempt(&trace.row, &outcome, &self.scenario.retries, answered_at, self.rng.f64()).change;
        trace.is_token_cleared = outcome.is_err_and(|failure| failure.fault == Fault::DeadToken);
        trace.row = Row {
            status: Some(change.status),
            state: RowState::decode(Some(change.status), change.retry_count, change.last_error.as_deref(), "no hold"),
            retry_count: change.retry_count,
            next_retry_at: change.next_retry_at,
            last_error: change.last_error,
            updated_at: Some(Time::UNIX_EPOCH + self.now),
            ..trace.row.clone()
        };
        match change.next_retry_at {
            Some(due) => _ = self.due.insert((between(Time::UNIX_EPOCH, due), number)),
            None => trace.ended_at = Some(self.now),
        }
    }
}
