//! One claimed row's attempt, from its loaded values to its result. It makes a request for each of the row's devices.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use futures_util::{StreamExt, future::join_all, stream};

use super::{Dispatcher, Hold, Permits, load::LoadedRow};
use crate::{
    destination::{Request, in_time, requests, timed_out},
    policy::{self, Judgement, RowHistory},
    row::{
        AcceptedDevices, Cause, Failure, Fault, Outcome, Policy, Row, Settlement, Source, Time, after_attempt, between,
    },
    store::Claimed,
};

pub(super) struct Attempt<'a> {
    pub dispatcher: &'a Arc<Dispatcher>,
    pub hold: &'a Hold,
    pub claimed: &'a Claimed,
    pub committed_at: Option<Time>,
}

/// How one request ended.
struct Reply {
    /// The place of its source.
    place: usize,
    outcome: Outcome,
    judgement: Judgement,
    ended_at: Time,
}

impl Attempt<'_> {
    pub async fn run(self, loaded: Result<LoadedRow, Failure>, permit: &mut Permits) -> Settlement {
        let (row, context) = (&self.claimed.row, &self.dispatcher.context);
        let policies = &context.store.rules.policies;
        let policy = loaded.as_ref().map_or(&policies.unloaded, |loaded| policies.of(loaded.sources[0].kind()));
        let settle = |row, outcome, now| after_attempt(row, &outcome, policy, now, fastrand::f64());
        let checked = loaded.and_then(|loaded| {
            // A kind's own TTL may be shorter than the one that claims go by.
            if row.has_expired(policy.ttl, self.claimed.now()) {
                return Err(Cause::Expired.because(Fault::Permanent, ""));
            }
            context.routing.resolve(row.destination.as_deref()).map(|_| loaded)
        });
        let LoadedRow { mut sources, reservation: _reservation } = match checked {
            Ok(loaded) => loaded,
            Err(failure) => {
                let mut settlement = settle(row, Err(failure), self.claimed.now());
                settlement
                    .explain_expiry(row, || self.dispatcher.why_untried(row.expiry(policy.ttl), self.committed_at));
                return settlement;
            }
        };

        let replies = self.send_all(&mut sources, policy, permit).await;
        if let Some(first) = replies.iter().find(|reply| reply.outcome.is_ok()) {
            self.observe_latency(first.ended_at);
        }
        // A retry's wait runs from here, however long the verdicts then take.
        let ended_at = replies.last().map_or_else(|| self.claimed.now(), |reply| reply.ended_at);
        if replies.iter().all(|reply| reply.outcome.is_ok()) {
            return settle(row, Ok(()), ended_at);
        }
        // Boxed, so that every attempt does not carry this rare step's state.
        let (accepted, outcome) = Box::pin(self.conclude(replies, &sources, permit)).await;
        settle(&Row { accepted, ..row.clone() }, outcome, ended_at)
    }

    /// Uses the row's permit, and as many more as are free.
    async fn send_all(&self, sources: &mut Vec<Source>, policy: &Policy, permit: &mut Permits) -> Vec<Reply> {
        let Dispatcher { context, destination, .. } = &**self.dispatcher;
        let (row, now) = (&self.claimed.row, self.claimed.now());
        let make =
            |source| destination.request(context.message_builder.message(row, source, now, row.expiry(policy.ttl)));
        let mut requests = requests(&**destination, sources, &row.accepted, make);
        // An outage ends the attempt at its first failure, so no device may always be the first.
        fastrand::shuffle(&mut requests);
        // A request has its own copy of the payload.
        if sources.iter().all(|source| destination.device(source).is_none()) {
            sources.clear();
        }

        let more_permits = permit.more_if_free(requests.len().saturating_sub(1));
        let (permit, is_halted) = (&*permit, &AtomicBool::new(false));
        let send = |(count, (place, request)): (usize, (usize, Result<Request, Failure>))| async move {
            // The run has waited for the first one's turn.
            if count > 0 && !is_halted.load(Relaxed) {
                context.wait_for_rate().await;
            }
            let request = request.and_then(|request| match is_halted.load(Relaxed) {
                true => Err(not_started("the request to another device failed")),
                false => Ok(request),
            });
            let send = |start_by| request.map(|request| destination.send(request, start_by));
            let (outcome, judgement) = self.exchange(policy, permit, send).await;
            is_halted.fetch_or(matches!(judgement, Judgement::Failed(Fault::Destination | Fault::Overload)), Relaxed);
            Reply { place, outcome, judgement, ended_at: self.claimed.now() }
        };
        let at_once = 1 + more_permits.as_ref().map_or(0, Permits::count);
        stream::iter(requests).enumerate().map(send).buffer_unordered(at_once).collect().await
    }

    /// Makes one request, if it may start, and tells the failure policy. `send` gets the time by which it must start.
    pub async fn exchange<F: Future<Output = Outcome>>(
        &self,
        policy: &Policy,
        permit: &Permits,
        send: impl FnOnce(Instant) -> Result<F, Failure>,
    ) -> (Outcome, Judgement) {
        let Dispatcher { context, destination, metrics, limiter, claim_sizer, .. } = &**self.dispatcher;
        let expiry = self.claimed.row.expiry(policy.ttl).unwrap_or(Time::MAX_UTC);
        let started_at = Instant::now();
        let begun = send(self.claimed.instant_of(expiry))
            .and_then(|sent| Ok((sent, self.start(policy, permit, expiry, started_at)?)));
        let (sent, started) = match begun {
            Ok(begun) => begun,
            Err(failure) => return (Err(failure.clone()), Judgement::Failed(failure.fault)),
        };

        metrics.in_flight.inc();
        let outcome = tokio::time::timeout(context.timeout, sent).await;
        let outcome = outcome.unwrap_or_else(|_| Err(timed_out(&**destination, context.timeout)));
        metrics.in_flight.dec();
        let reply_time = started_at.elapsed();
        metrics.request_duration.observe(reply_time.as_secs_f64());
        claim_sizer.replied(reply_time);
        let cause = outcome.as_ref().err().map(|failure| tracing::field::display(failure.cause));
        tracing::debug!(row = %self.claimed.row.id.printable(), took = ?reply_time, cause, "request ended");
        let judgement = limiter.finish(started, &outcome);
        (outcome, judgement)
    }

    fn start(&self, policy: &Policy, permit: &Permits, expiry: Time, now: Instant) -> Result<policy::Request, Failure> {
        let context = &self.dispatcher.context;
        if context.stopping.is_cancelled() {
            return Err(not_started("the relay was stopping or reloading"));
        }
        if !self.hold.protects_its_rows() {
            return Err(not_started("the claim's transaction was lost"));
        }
        let last_start_in_lease = self.claimed.claimed_at() + (context.store.rules.lease - context.timeout);
        in_time(self.claimed.instant_of(last_start_in_lease.min(expiry)))?;
        let history = RowHistory::of(&self.claimed.row, policy, self.claimed.now(), now);
        permit.start(history).ok_or_else(|| not_started("the destination was paused"))
    }

    /// Up to the first device that accepts the row.
    pub fn observe_latency(&self, accepted_at: Time) {
        let row = &self.claimed.row;
        if row.accepted.is_empty() {
            let since = self.committed_at.filter(|_| row.deliver_at.is_none()).unwrap_or_else(|| row.start());
            self.dispatcher.metrics.observe_delivery(between(since, accepted_at));
        }
    }

    /// Finds out whose fault each failure is, and which of them decides what becomes of the row.
    async fn conclude(
        &self,
        replies: Vec<Reply>,
        sources: &[Source],
        permit: &mut Permits,
    ) -> (AcceptedDevices, Outcome) {
        let Dispatcher { destination, metrics, limiter, .. } = &**self.dispatcher;
        let row = &self.claimed.row;
        if replies.iter().any(|reply| matches!(reply.judgement, Judgement::Undecided(_))) {
            // The rows that will decide it may need this permit.
            permit.release();
        }
        let device = |place: usize| destination.device(sources.get(place)?);
        let newly_accepted =
            replies.iter().filter(|reply| reply.outcome.is_ok()).filter_map(|reply| device(reply.place));
        let accepted = row.accepted.updated((0..sources.len()).filter_map(device), &newly_accepted.collect::<Vec<_>>());

        let judge = |Reply { place, outcome, judgement, .. }| async move {
            let fault = limiter.fault(judgement).await?;
            let failure = outcome.err()?.blame(fault);
            Some(match device(place).filter(|_| fault == Fault::DeadToken) {
                Some(_) => self.dispatcher.clear_dead_token(&row.id, &sources[place], sources, failure).await,
                None => failure,
            })
        };
        let mut failures: Vec<_> = join_all(replies.into_iter().map(judge)).await.into_iter().flatten().collect();
        let deciding = Failure::take_deciding(&mut failures);
        // That one is counted with the row's result.
        failures.iter().for_each(|other| metrics.failures(other.cause).inc());
        (accepted, deciding.map_or(Ok(()), Err))
    }
}

pub(super) fn not_started(why: &str) -> Failure {
    Cause::NotStarted.because(Fault::Nobody, why)
}
