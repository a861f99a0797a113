//! One claimed row's attempt, from its loaded values to its result.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    Dispatcher, Finished, Room,
    gate::{QUIET, Started},
};
use crate::{
    destination::{Request, in_time},
    row::{Cause, Failure, Fault, Outcome, Source, Time, after_attempt, between},
    store::Claimed,
};

pub(super) struct Attempt {
    pub dispatcher: Arc<Dispatcher>,
    pub claimed: Claimed,
    pub committed_at: Option<Time>,
    pub room: Room,
    /// When the request ended. A retry's wait runs from here, however long the gate then takes to settle the blame.
    pub answered_at: Option<Time>,
}

impl Attempt {
    pub async fn run(mut self, source: Result<Source, Failure>) {
        let context = self.dispatcher.context.clone();
        let policies = &context.store.rules.policies;
        let policy = source.as_ref().map_or(&policies.unloaded, |source| policies.of(source.kind()));
        let outcome = match source {
            Ok(source) => self.deliver(&source, self.claimed.row.expiry(policy.ttl)).await,
            Err(failure) => self.fail_unloaded(failure).await,
        };
        let now = self.answered_at.unwrap_or_else(|| self.claimed.now());
        let settlement = after_attempt(&self.claimed.row, &outcome, policy, now, fastrand::f64());

        let Self { dispatcher, claimed, committed_at, room, .. } = self;
        // The room is held until the result is queued, so a settler that falls behind slows the claims.
        let _ = context.results.send(Finished { dispatcher, claimed, settlement, committed_at }).await;
        drop(room);
    }

    /// A load query that fails for every row pauses the destination, whose probes then try it again.
    async fn fail_unloaded(&mut self, failure: Failure) -> Outcome {
        match (failure.fault == Fault::Destination).then(|| self.room.start()).flatten() {
            Some(started) => self.dispatcher.gate.record(started, "", Err(failure)).await,
            None => Err(failure),
        }
    }

    async fn deliver(&mut self, source: &Source, expiry: Time) -> Outcome {
        let context = &self.dispatcher.context;
        let (row, now) = (&self.claimed.row, self.claimed.now());
        // A kind's own TTL may be shorter than the one that claims go by.
        if now >= expiry {
            return Err(Cause::Expired.because(Fault::Permanent, ""));
        }
        context.routing.resolve(row.destination.as_deref())?;
        let request = self.dispatcher.destination.request(context.composer.message(&row.id, source, now, expiry))?;

        let not_started = |why| Cause::NotStarted.because(Fault::Nobody, why);
        if context.stopping.is_cancelled() {
            return Err(not_started("the relay was stopping"));
        }
        let last_start_in_lease = self.claimed.claimed_at() + (context.store.rules.lease - context.timeout);
        in_time(self.claimed.instant_of(last_start_in_lease.min(expiry)))?;
        let started = self.room.start().ok_or_else(|| not_started("the destination was paused"))?;

        let is_to_a_token = source.bytes("token") == Some(request.recipient.as_bytes());
        match self.send(request, started, expiry).await {
            // Any project's key can send to a topic.
            Ok(()) if is_to_a_token => {
                self.dispatcher.has_delivered.store(true, Relaxed);
                Ok(())
            }
            // Boxed, so that every attempt does not carry this rare step's state.
            Err(failure) if failure.fault == Fault::DeadToken => {
                Err(Box::pin(self.dispatcher.bury(&self.claimed.row.id, source, failure)).await)
            }
            outcome => outcome,
        }
    }

    async fn send(&mut self, request: Request, started: Started, expiry: Time) -> Outcome {
        let Dispatcher { context, destination, metrics, gate, .. } = &*self.dispatcher;
        let recipient = request.recipient.clone();
        metrics.in_flight.inc();
        let outcome =
            tokio::time::timeout(context.timeout, destination.send(request, self.claimed.instant_of(expiry))).await;
        metrics.in_flight.dec();
        let now = *self.answered_at.insert(self.claimed.now());
        metrics.request_duration.observe(started.at.elapsed().as_secs_f64());

        let outcome = outcome.unwrap_or_else(|_| {
            Err(Cause::Timeout
                .because(Fault::Transient, format!("no reply within {}", humantime::format_duration(context.timeout))))
        });
        if outcome.is_ok() {
            let row = &self.claimed.row;
            let since = self.committed_at.filter(|_| row.deliver_at.is_none()).unwrap_or_else(|| row.start());
            metrics.delivery_latency.observe(between(since, now).as_secs_f64());
        }
        gate.record(started, &recipient, outcome.map_err(|failure| self.reconsider(failure))).await
    }

    /// Moves the blame to the row where other rows' successes have cleared the destination.
    fn reconsider(&self, failure: Failure) -> Failure {
        let (dispatcher, row) = (&self.dispatcher, &self.claimed.row);
        // Without this, one payload that a firewall always refuses would pause the destination again and again.
        let fails_while_others_pass = || {
            matches!(failure.cause, Cause::Credentials | Cause::WrongUrl)
                && row.cause() == Some(failure.cause)
                && row
                    .updated_at
                    .is_some_and(|failed_at| dispatcher.gate.answered_within(between(failed_at, self.claimed.now())))
        };
        match failure.fault {
            Fault::Unproven if dispatcher.has_delivered.load(Relaxed) => failure.blame(Fault::DeadToken),
            // One connection that could not be made, while others work.
            Fault::Destination if failure.cause == Cause::Transport && dispatcher.gate.answered_within(QUIET) => {
                failure.blame(Fault::Unproven)
            }
            Fault::Destination if fails_while_others_pass() => failure.blame(Fault::Unproven),
            _ => failure,
        }
    }
}
