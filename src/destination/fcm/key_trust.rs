//! Decides whether SENDER_ID_MISMATCH, or "invalid token", is about the token or about the relay's set-up.
//!
//! A key for the wrong project gets it for every token but its own few, and tokens that are cleared then are lost.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
};

use crate::row::{Cause, Fault, Outcome};

const REMEMBERED_TOKENS: usize = 32;
/// Different tokens that must have been accepted for each one that was not the project's.
const ACCEPTED_PER_MISMATCH: usize = 3;

#[derive(Default)]
pub struct KeyTrust {
    hasher: RandomState,
    /// The last different tokens, hashed, and whether each was accepted.
    recent: VecDeque<(u64, bool)>,
}

impl KeyTrust {
    /// Learns from the outcome of a message to a token. One to a topic proves nothing: any project's key can send it.
    pub fn review(&mut self, token: &str, outcome: Outcome) -> Outcome {
        match outcome {
            Ok(()) => self.remember(token, true),
            Err(failure) if failure.fault == Fault::SuspectKey => {
                self.remember(token, false);
                let fault = match (failure.cause, self.is_trusted()) {
                    // No other key would make this text a token, so waiting cannot help.
                    (Cause::InvalidArgument, true) => Fault::DeadToken,
                    (Cause::InvalidArgument, false) => Fault::Permanent,
                    (_, true) => Fault::SuspectToken,
                    (_, false) => Fault::SuspectKey,
                };
                return Err(failure.blame(fault));
            }
            Err(_) => {}
        }
        outcome
    }

    fn remember(&mut self, token: &str, is_accepted: bool) {
        let hash = self.hasher.hash_one(token);
        self.recent.retain(|(other, _)| *other != hash);
        self.recent.truncate(REMEMBERED_TOKENS - 1);
        self.recent.push_front((hash, is_accepted));
    }

    fn is_trusted(&self) -> bool {
        let accepted = self.recent.iter().filter(|(_, is_accepted)| *is_accepted).count();
        accepted >= (self.recent.len() - accepted) * ACCEPTED_PER_MISMATCH
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use fastrand::Rng;

    use super::*;
    use crate::{
        policy::simulation::{Run, any_magnitude, for_seeds, scenario, simulate, stream},
        row::Status,
    };

    /// Each row goes to the token of its number in `tokens`.
    fn run(
        rng: &mut Rng,
        commits: Vec<Duration>,
        tokens: Vec<usize>,
        is_owned: impl Fn(usize) -> bool + 'static,
    ) -> Run {
        let mut trust = KeyTrust::default();
        let receiver = move |_, row: usize| {
            let mismatch = || Cause::SenderIdMismatch.because(Fault::SuspectKey, "");
            let outcome = is_owned(tokens[row]).then_some(()).ok_or_else(mismatch);
            (Duration::from_millis(20), trust.review(&tokens[row].to_string(), outcome))
        };
        simulate(scenario(rng, commits, Box::new(receiver), Duration::from_secs(40)))
    }

    fn cleared(run: &Run) -> usize {
        run.rows.iter().filter(|trace| trace.is_token_cleared).count()
    }

    #[test]
    fn a_wrong_key_clears_no_token_even_if_its_own_two_get_most_messages() {
        for_seeds(40, |rng| {
            let (rate, owned, share) = (any_magnitude(rng, 0.1..1000.0), rng.usize(..=2), rng.f64());
            let tokens: Vec<_> =
                (0..300).map(|_| if rng.f64() < share { rng.usize(..2) } else { rng.usize(2..50) }).collect();
            let commits = stream(rng, Duration::ZERO, tokens.len(), rate);

            let run = run(rng, commits, tokens, move |token| token < owned);

            assert_eq!((cleared(&run), run.count(Status::Failed), run.retries_spent()), (0, 0, 0));
        });
    }

    #[test]
    fn a_wrong_key_that_owns_many_tokens_clears_none_of_a_burst_of_others() {
        for_seeds(20, |rng| {
            let (owned, others) = (rng.usize(3..100), rng.usize(12..500));
            let commits = [vec![Duration::ZERO; owned], vec![Duration::from_secs(2); others]].concat();

            let run = run(rng, commits, (0..owned + others).collect(), move |token| token < owned);

            assert_eq!((cleared(&run), run.count(Status::Pending)), (0, others));
        });
    }

    #[test]
    fn the_right_key_clears_the_tokens_of_another_project() {
        for_seeds(20, |rng| {
            let (rate, one_in) = (any_magnitude(rng, 0.1..1000.0), rng.usize(10..50));
            let commits = stream(rng, Duration::ZERO, one_in * 10 + 1, rate);
            let tokens = (0..commits.len()).collect();

            let run = run(rng, commits, tokens, move |token| token % one_in != one_in - 1);

            assert_eq!(cleared(&run), 10);
        });
    }
}
