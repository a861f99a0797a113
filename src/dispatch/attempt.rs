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

/// After each token that is accepted. A key for the wrong project may have one of its own among the recipients.
const MISMATCHES_BELIEVED: u32 = 10;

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
        let _ =
            context.results.send(Finished { dispatcher, claimed, settlement, committed_at, was_refused: false }).await;
        drop(room);
    }

    /// A load query that fails for every row pauses the destination, whose probes then try it again.
    async fn fail_unloaded(&mut self, failure: Failure) -> Outcome {
        match (failure.fault == Fault::Destination).then(|| self.room.start()).flatten() {
            Some(started) => self.dispatcher.gate.record(started, "", Err(failure)).await,
            None => Err(failure),
        }
    }

    async fn deliver(&mut self, source: &Source, expires_at: Option<Time>) -> Outcome {
        let expiry = expires_at.unwrap_or(Time::MAX_UTC);
        let context = &self.dispatcher.context;
        let (row, now) = (&self.claimed.row, self.claimed.now());
        // A kind's own TTL may be shorter than the one that claims go by.
        if now >= expiry {
            return Err(Cause::Expired.because(Fault::Permanent, ""));
        }
        context.routing.resolve(row.destination.as_deref())?;
        let request = self.dispatcher.destination.request(context.composer.message(row, source, now, expires_at))?;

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
                self.dispatcher.mismatches_believed.store(MISMATCHES_BELIEVED, Relaxed);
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
        match outcome {
            // Five such rows would otherwise pause a quiet destination again and again, and never run out of retries.
            Err(failure)
                if failure.fault == Fault::Transient
                    && gate.next_probe().is_none()
                    && self.fails_while_others_pass(&failure) =>
            {
                Err(failure)
            }
            outcome => gate.record(started, &recipient, outcome.map_err(|failure| self.reconsider(failure))).await,
        }
    }

    /// Whether the row's last try failed in the same way, and another row has been answered since.
    fn fails_while_others_pass(&self, failure: &Failure) -> bool {
        let (gate, row) = (&self.dispatcher.gate, &self.claimed.row);
        row.cause() == Some(failure.cause)
            && row.updated_at.is_some_and(|failed_at| gate.answered_within(between(failed_at, self.claimed.now())))
    }

    /// Moves the blame to the row where other rows' successes have cleared the destination.
    fn reconsider(&self, failure: Failure) -> Failure {
        let Dispatcher { gate, mismatches_believed, .. } = &*self.dispatcher;
        let believe_mismatch =
            || mismatches_believed.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        match (failure.fault, failure.cause) {
            (Fault::Unproven, _) if believe_mismatch() => failure.blame(Fault::DeadToken),
            // One connection that could not be made, while others work.
            (Fault::Destination, Cause::Transport) if gate.answered_within(QUIET) => failure.blame(Fault::Unproven),
            // One payload that a firewall always refuses.
            (Fault::Destination, Cause::Credentials | Cause::WrongUrl) if self.fails_while_others_pass(&failure) => {
                failure.blame(Fault::Unproven)
            }
            _ => failure,
        }
    }
}
