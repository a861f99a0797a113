//! Sends a run's next rows together, to a destination that keeps their order. To the failure policy that is one request.

use std::sync::{Arc, atomic::AtomicUsize};

use super::{Dispatcher, Hold, Permits, run::RunRow};
use crate::{
    destination::{Batches, Request, requests},
    row::{Policy, Settlement, after_attempt},
};

impl Dispatcher {
    /// Returns the results of the first rows, up to one that fails. It is empty if they make no batch.
    pub(super) async fn send_batch(
        self: &Arc<Self>,
        batches: &dyn Batches,
        hold: &Hold,
        rows: &[RunRow],
        permit: &mut Permits,
    ) -> Vec<Settlement> {
        let (mut requests, mut policies) = (Vec::<Request>::new(), Vec::new());
        for (request, policy) in rows.iter().map_while(|row| self.plain_request(row)) {
            if !batches.can_join(requests.first().unwrap_or(&request), &request) {
                break;
            }
            requests.push(request);
            policies.push(policy);
        }
        if requests.len() < 2 {
            return Vec::new();
        }
        // The run has waited for the first one's turn.
        for _ in 1..requests.len() {
            self.context.wait_for_rate().await;
        }

        let accepted = AtomicUsize::new(0);
        let send = |_| Ok(batches.send_batch(requests, &accepted));
        let (outcome, judgement) = rows[0].attempt(self, hold).exchange(policies[0], permit, send).await;
        let (accepted, ended_at) = (accepted.into_inner(), rows[0].claimed.now());
        rows[..accepted].iter().for_each(|row| row.attempt(self, hold).observe_latency(ended_at));
        let mut outcomes = vec![Ok(()); accepted];
        if let Err(failure) = outcome {
            // The rows that will decide it may need this permit.
            permit.release();
            outcomes.extend(self.limiter.fault(judgement).await.map(|fault| Err(failure.blame(fault))));
        }
        let settle = |((row, policy), outcome): ((&RunRow, _), _)| {
            after_attempt(&row.claimed.row, &outcome, policy, ended_at, fastrand::f64())
        };
        rows.iter().zip(policies).zip(outcomes).map(settle).collect()
    }

    /// `None` for a row that needs an attempt of its own: it makes no request, or its TTL ends soon.
    fn plain_request(&self, RunRow { claimed, loaded, .. }: &RunRow) -> Option<(Request, &Policy)> {
        let (context, row, now) = (&self.context, &claimed.row, claimed.now());
        let sources = &loaded.as_ref().ok()?.sources;
        let policy = context.store.rules.policies.of(sources[0].kind());
        if row.has_expired(policy.ttl, now + context.timeout)
            || context.routing.resolve(row.destination.as_deref()).is_err()
        {
            return None;
        }
        let make = |source| {
            self.destination.request(context.message_builder.message(row, source, now, row.expiry(policy.ttl)))
        };
        let [(_, request)] = requests(&*self.destination, sources, &row.accepted, make).try_into().ok()?;
        Some((request.ok()?, policy))
    }
}
