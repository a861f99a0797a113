//! Clears a dead token without ever queueing on the application's row.
//!
//! The application's inserts share-lock the recipient's row, and would queue behind a relay that waited for it.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::Dispatcher;
use crate::{
    logging::log_at,
    row::{Cause, Failure, Fault, RowId, Source},
    store::{self, Store},
};

/// Tokens that are found dead together share a commit. The application may wait for all of them, so they are few.
const LARGEST_BATCH: usize = 25;
const MOST_POSTPONED: usize = 1000;
/// The row's result waits for these tries, because the lock may be a new token being registered.
const QUICK_TRIES: usize = 4;
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(600);

pub struct TokenCleaner {
    waiting: Mutex<Vec<(Source, oneshot::Sender<store::Result<bool>>)>>,
    /// Held by whoever clears the next batch.
    turn: tokio::sync::Mutex<()>,
    postponed: Arc<Semaphore>,
}

impl Default for TokenCleaner {
    fn default() -> Self {
        Self { waiting: Mutex::default(), turn: ().into(), postponed: Arc::new(Semaphore::new(MOST_POSTPONED)) }
    }
}

impl TokenCleaner {
    async fn clear(&self, store: &Store, source: &Source) -> store::Result<bool> {
        let (sender, mut result) = oneshot::channel();
        self.waiting.lock().push((source.clone(), sender));
        loop {
            let _turn = tokio::select! {
                biased;
                // A batch is dropped only as the relay stops.
                result = &mut result => return result.unwrap_or(Ok(false)),
                turn = self.turn.lock() => turn,
            };
            let most = if store.may_clear_tokens_together() { LARGEST_BATCH } else { 1 };
            let (sources, senders): (Vec<_>, Vec<_>) = {
                let mut waiting = self.waiting.lock();
                let count = waiting.len().min(most);
                waiting.drain(..count).unzip()
            };
            let cleared = store.clear_tokens(&sources).await;
            for (place, sender) in senders.into_iter().enumerate() {
                let _ = sender.send(cleared.as_ref().map(|cleared| cleared[place]).map_err(Clone::clone));
            }
        }
    }
}

enum Token {
    Gone,
    Replaced,
    StillThere,
}

impl Dispatcher {
    /// Returns the failure to settle the row with: another one if the recipient has a new token by now.
    /// `source` has the dead token, and is one of the row's `loaded` ones.
    pub(super) async fn clear_dead_token(
        self: &Arc<Self>,
        id: &RowId,
        source: &Source,
        loaded: &[Source],
        failure: Failure,
    ) -> Failure {
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(25))
            .with_max_delay(Duration::from_secs(5))
            .without_max_times()
            .with_total_delay(Some(TIME_TO_GIVE_UP))
            .build();
        for delay in delays.by_ref().take(QUICK_TRIES) {
            match self.clear(id, source, loaded).await {
                Ok(Token::Gone) => return failure,
                Ok(Token::Replaced) => {
                    return Cause::TokenChanged.because(Fault::Nobody, "the dead token has been replaced");
                }
                Ok(Token::StillThere) => tokio::time::sleep(delay).await,
                // Whether there is a new token is unknown, so the row must not fail yet.
                Err(error) if error.is_temporary() => return failure.blame(Fault::Configuration),
                Err(error) => {
                    let level = self.log_limit.level(tracing::Level::ERROR, "token_not_cleared", None);
                    log_at!(level, row = %id.printable(), error = %error.without_data(), "fcm.clear_token failed");
                    return failure;
                }
            }
        }

        // A token that is left is found dead again by the recipient's next message.
        if let Ok(permit) = self.context.token_cleaner.postponed.clone().try_acquire_owned() {
            let (dispatcher, id, source) = (self.clone(), id.clone(), source.clone());
            let keep_trying = async move {
                for delay in delays {
                    tokio::time::sleep(delay).await;
                    if matches!(dispatcher.clear(&id, &source, &[]).await, Ok(Token::Gone | Token::Replaced)) {
                        break;
                    }
                }
                tracing::debug!(row = %id.printable(), "no more tries to clear the token");
                drop(permit);
            };
            self.context.attempts.spawn(self.context.stopping.clone().run_until_cancelled_owned(keep_trying));
        }
        failure
    }

    async fn clear(&self, id: &RowId, sent: &Source, loaded: &[Source]) -> store::Result<Token> {
        let store = &self.context.store;
        if self.context.token_cleaner.clear(store, sent).await? {
            self.context.metrics.tokens_cleared.inc();
            return Ok(Token::Gone);
        }
        let current = store.load(std::slice::from_ref(id)).await?.remove(id).and_then(Result::ok).unwrap_or_default();
        let is_among = |source, others: &[Source]| {
            others.iter().any(|other| self.destination.device(other) == self.destination.device(source))
        };
        let is_new = |source| self.destination.device(source).is_some() && !is_among(source, loaded);
        Ok(if store.clears_tokens() && is_among(sent, &current) {
            Token::StillThere
        } else if current.iter().any(is_new) {
            Token::Replaced
        } else {
            Token::Gone
        })
    }
}
