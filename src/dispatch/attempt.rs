//! One claimed row's attempt, from its loaded values to its result.

use std::{sync::Arc, time::Instant};

use super::{Dispatcher, Hold, Permits, load::LoadedRow};
use crate::{
    destination::{Request, in_time},
    policy::{Judgement, RowHistory},
    row::{Cause, Failure, Fault, Outcome, Policy, Settlement, Time, after_attempt, between},
    store::Claimed,
};

pub(super) struct Attempt<'a> {
    pub dispatcher: &'a Arc<Dispatcher>,
    pub hold: &'a Hold,
    pub claimed: &'a Claimed,
    pub committed_at: Option<Time>,
    pub permit: &'a mut Permits,
    /// When the request ended. A retry's wait runs from here, however long the verdict then takes.
    pub answered_at: Option<Time>,
}

impl Attempt<'_> {
    pub async fn run(mut self, loaded: Result<LoadedRow, Failure>) -> Settlement {
        let policies = &self.dispatcher.context.store.rules.policies;
        let policy = loaded.as_ref().map_or(&policies.unloaded, |loaded| policies.of(loaded.source.kind()));
        let outcome = match loaded {
            Ok(loaded) => self.deliver(loaded, policy).await,
            Err(failure) => Err(failure),
        };
        let now = self.answered_at.unwrap_or_else(|| self.claimed.now());
        after_attempt(&self.claimed.row, &outcome, policy, now, fastrand::f64())
    }

    async fn deliver(&mut self, LoadedRow { source, _reservation }: LoadedRow, policy: &Policy) -> Outcome {
        let context = &self.dispatcher.context;
        let (row, now) = (&self.claimed.row, self.claimed.now());
        // A kind's own TTL may be shorter than the one that claims go by.
        if row.has_expired(policy.ttl, now) {
            return Err(Cause::Expired.because(Fault::Permanent, ""));
        }
        context.routing.resolve(row.destination.as_deref())?;
        let expiry = row.expiry(policy.ttl);
        let request = self.dispatcher.destination.request(context.composer.message(row, &source, now, expiry))?;
        // The request has its own copy of the payload.
        let source_of_token = source.bytes("token").is_some().then_some(source);

        match (self.send(request, policy, expiry.unwrap_or(Time::MAX_UTC)).await, source_of_token) {
            // Boxed, so that every attempt does not carry this rare step's state.
            (Err(failure), Some(source)) if failure.fault == Fault::DeadToken => {
                Err(Box::pin(self.dispatcher.clear_dead_token(&self.claimed.row.id, &source, failure)).await)
            }
            (outcome, _) => outcome,
        }
    }

    async fn send(&mut self, request: Request, policy: &Policy, expiry: Time) -> Outcome {
        let Dispatcher { context, destination, metrics, limiter, pace, .. } = &**self.dispatcher;
        let not_started = |why| Cause::NotStarted.because(Fault::Nobody, why);
        if context.stopping.is_cancelled() {
            return Err(not_started("the relay was stopping"));
        }
        if !self.hold.protects_its_rows() {
            return Err(not_started("the claim's transaction was lost"));
        }
        let last_start_in_lease = self.claimed.claimed_at() + (context.store.rules.lease - context.timeout);
        in_time(self.claimed.instant_of(last_start_in_lease.min(expiry)))?;
        let (row, started_at) = (&self.claimed.row, Instant::now());
        let history = RowHistory::of(row, policy, self.claimed.now(), started_at);
        let started = self.permit.start(history).ok_or_else(|| not_started("the destination was paused"))?;

        metrics.in_flight.inc();
        let sent = destination.send(request, self.claimed.instant_of(expiry));
        let outcome = tokio::time::timeout(context.timeout, sent).await.unwrap_or_else(|_| {
            let timeout = humantime::format_duration(context.timeout);
            Err(Cause::Timeout.because(Fault::Overload, format!("no reply within {timeout}")))
        });
        metrics.in_flight.dec();
        let reply_time = started_at.elapsed();
        metrics.request_duration.observe(reply_time.as_secs_f64());
        pace.replied(reply_time);
        let now = *self.answered_at.insert(self.claimed.now());

        let fault = match limiter.finish(started, &outcome) {
            Judgement::Accepted => {
                let since = self.committed_at.filter(|_| row.deliver_at.is_none()).unwrap_or_else(|| row.start());
                metrics.delivery_latency.observe(between(since, now).as_secs_f64());
                return Ok(());
            }
            Judgement::Failed(fault) => fault,
            Judgement::Undecided(suspect) => {
                // The rows that will decide it may need this permit.
                self.permit.release();
                Box::pin(limiter.verdict(suspect)).await
            }
        };
        outcome.map_err(|failure| failure.blame(fault))
    }
}
