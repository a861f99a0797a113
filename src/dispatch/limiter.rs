//! Runs a destination's [`FailurePolicy`] on the real clock: hands out its permits, and waits for its verdicts.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::PollTrigger;
use crate::{
    metrics::DestinationMetrics,
    policy::{FailurePolicy, Grant, Judgement, Queue, Request, RowHistory},
    row::{Failure, Fault, Outcome},
};

/// Time alone can change the policy's answers, so it is asked again this often.
const TICK: Duration = Duration::from_millis(50);

pub struct Limiter {
    name: String,
    policy: Mutex<FailurePolicy>,
    last_failure: Mutex<Option<Failure>>,
    released: Notify,
    answered: Notify,
    poll_trigger: Arc<PollTrigger>,
    metrics: Arc<DestinationMetrics>,
}

/// Leave to have some requests in flight. Dropping it gives that back.
pub struct Permits {
    limiter: Arc<Limiter>,
    pub queue: Queue,
    grant: Grant,
    is_used: AtomicBool,
}

impl Limiter {
    pub fn new(
        name: &str,
        policy: FailurePolicy,
        poll_trigger: Arc<PollTrigger>,
        metrics: Arc<DestinationMetrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            policy: Mutex::new(policy),
            last_failure: Mutex::default(),
            released: Notify::new(),
            answered: Notify::new(),
            poll_trigger,
            metrics,
        })
    }

    pub fn ask<T>(&self, question: impl FnOnce(&FailurePolicy, Instant) -> T) -> T {
        question(&self.policy.lock(), Instant::now())
    }

    /// While the destination is taken for down, its last failure.
    pub fn outage(&self) -> Option<Failure> {
        self.ask(|policy, _| policy.is_down()).then(|| self.last_failure.lock().clone())?
    }

    /// When the poller may probe next. `None` unless it is limited to probes.
    pub fn next_probe(&self) -> Option<Instant> {
        self.ask(|policy, now| policy.next_probe(Queue::Poller, now))
    }

    /// Waits for at least one permit, and takes up to `wanted`. Between its probes the poller gets none rather
    /// than wait, because it still has rows to expire.
    pub async fn acquire(self: &Arc<Self>, queue: Queue, wanted: usize) -> Permits {
        loop {
            let released = self.released.notified();
            let granted = self.policy.lock().acquire(queue, wanted, Instant::now());
            if granted.is_some() || (queue == Queue::Poller && self.next_probe().is_some()) {
                return Permits::new(self, queue, granted.unwrap_or_default());
            }
            let _ = tokio::time::timeout(TICK, released).await;
        }
    }

    pub fn finish(&self, request: Request, outcome: &Outcome) -> Judgement {
        self.tell(outcome, |policy, now| policy.finish(request, outcome, now))
    }

    /// For an outcome that is no row's request.
    pub fn checked(&self, outcome: &Outcome) {
        self.tell(outcome, |policy, now| policy.checked(outcome, now));
    }

    /// Waits, for a second at most, until other rows' results tell whose fault a failure is. `None` for a success.
    pub async fn fault(&self, judgement: Judgement) -> Option<Fault> {
        let suspect = match judgement {
            Judgement::Accepted => return None,
            Judgement::Failed(fault) => return Some(fault),
            Judgement::Undecided(suspect) => suspect,
        };
        loop {
            let answered = self.answered.notified();
            if let Some(fault) = self.ask(|policy, now| policy.judge(&suspect, now)) {
                return Some(fault);
            }
            let _ = tokio::time::timeout_at(suspect.deadline().into(), answered).await;
        }
    }

    /// Lets the policy's time pass. Runs until it is dropped.
    pub async fn keep_time(self: Arc<Self>) {
        loop {
            self.tell(&Ok(()), FailurePolicy::tick);
            tokio::time::sleep(TICK * 4).await;
        }
    }

    /// Gives the policy an event, and makes known what that changed.
    fn tell<T>(&self, outcome: &Outcome, event: impl FnOnce(&mut FailurePolicy, Instant) -> T) -> T {
        let (mut policy, now) = (self.policy.lock(), Instant::now());
        let (was_down, was_probing) = (policy.is_down(), policy.next_probe(Queue::Poller, now).is_some());
        let result = event(&mut policy, now);
        match outcome {
            Ok(()) => self.answered.notify_waiters(),
            // It says nothing of the destination.
            Err(failure) if failure.fault == Fault::Nobody => {}
            Err(failure) => *self.last_failure.lock() = Some(failure.clone()),
        }
        if was_probing && policy.next_probe(Queue::Poller, now).is_none() {
            self.poll_trigger.request_sweep();
        }
        self.metrics.concurrency_limit.set(policy.concurrency_limit() as i64);
        self.metrics.paused.set(policy.is_down().into());
        if policy.is_down() != was_down {
            match self.last_failure.lock().as_ref().filter(|_| policy.is_down()) {
                Some(Failure { cause, detail, .. }) => {
                    tracing::error!(destination = self.name, %cause, ?detail, "delivery is paused");
                }
                None => tracing::info!(destination = self.name, "delivery resumes"),
            }
        }
        result
    }
}

impl Permits {
    fn new(limiter: &Arc<Limiter>, queue: Queue, grant: Grant) -> Self {
        Self { limiter: limiter.clone(), queue, grant, is_used: false.into() }
    }

    pub fn count(&self) -> usize {
        self.grant.count
    }

    pub fn is_for_probing(&self) -> bool {
        self.grant.is_probe || self.grant.count == 0
    }

    /// Splits off the permit for one request.
    pub fn take_one(&mut self) -> Self {
        let grant = Grant { count: self.grant.count.min(1), is_probe: std::mem::take(&mut self.grant.is_probe) };
        self.grant.count -= grant.count;
        Self::new(&self.limiter, self.queue, grant)
    }

    /// Up to `wanted` further permits, without waiting.
    pub fn more_if_free(&self, wanted: usize) -> Option<Self> {
        if wanted == 0 || self.is_for_probing() {
            return None;
        }
        let grant = self.limiter.policy.lock().acquire(self.queue, wanted, Instant::now())?;
        Some(Self::new(&self.limiter, self.queue, grant))
    }

    /// Begins a request. `None` if the destination has meanwhile asked every sender to wait.
    pub fn start(&self, row: RowHistory) -> Option<Request> {
        self.is_used.store(true, Relaxed);
        self.limiter.policy.lock().start(self.queue, row, Instant::now())
    }

    pub fn release(&mut self) {
        if self.grant.count > 0 {
            self.grant.is_probe &= !self.is_used.load(Relaxed);
            self.limiter.policy.lock().release(self.queue, std::mem::take(&mut self.grant));
            self.limiter.released.notify_waiters();
        }
    }
}

impl Drop for Permits {
    fn drop(&mut self) {
        self.release();
    }
}
