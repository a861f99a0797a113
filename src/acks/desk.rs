//! Answers one request.
//!
//! A receipt is checked before it counts against `acks.rate_limit`, and so is a recent repeat. Neither a forger nor
//! the holder of one true receipt can use up the limit, or reach MySQL.

use std::{collections::HashSet, num::NonZeroU32, sync::Arc, time::Duration};

use axum::body::{Body, to_bytes};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body as _, Incoming},
    header::{self, HeaderValue},
};
use parking_lot::Mutex;

use super::{connections::Connection, recorder::Queue};
use crate::{
    config::Acks,
    message::{Notary, Seal},
    metrics::Metrics,
    row::between,
    store::{Store, receipts::Receipt},
};

/// Twice the longest receipt.
const LARGEST_BODY: usize = 2048;
/// Past this many requests a second that record nothing, each is held up, which slows its connection.
const IDLE_REQUESTS: NonZeroU32 = NonZeroU32::new(1000).unwrap();
const HOLD_UP: Duration = Duration::from_millis(250);
/// Between this many and twice as many of the last receipts are remembered.
const REMEMBERED: usize = 20_000;

/// Why a request failed, in words for whoever writes the client.
struct Refusal(StatusCode, &'static str);

const NO_SUCH_PATH: Refusal = Refusal(StatusCode::NOT_FOUND, "receipts go to /ack\n");
const WRONG_METHOD: Refusal = Refusal(StatusCode::METHOD_NOT_ALLOWED, "use POST\n");
const WRONG_ORIGIN: Refusal = Refusal(StatusCode::FORBIDDEN, "this origin is not in acks.allowed_origins\n");
const TOO_LARGE: Refusal = Refusal(StatusCode::PAYLOAD_TOO_LARGE, "the body must be one receipt\n");
const FORGED: Refusal = Refusal(StatusCode::BAD_REQUEST, "the body must be a message's `receipt`, as it came\n");
const TOO_OLD: Refusal = Refusal(StatusCode::GONE, "the receipt is older than acks.max_age\n");
const TOO_MANY: Refusal = Refusal(StatusCode::TOO_MANY_REQUESTS, "too many receipts; try again\n");
const NOT_STORED: Refusal = Refusal(StatusCode::SERVICE_UNAVAILABLE, "the receipt was not stored; try again\n");

pub struct Desk {
    config: Acks,
    notary: Arc<Notary>,
    store: Arc<Store>,
    queue: Queue,
    metrics: Arc<Metrics>,
    receipt_rate: DefaultDirectRateLimiter,
    idle_rate: DefaultDirectRateLimiter,
    recent: Mutex<Recent>,
}

impl Desk {
    pub fn new(config: &Acks, notary: Arc<Notary>, store: Arc<Store>, queue: Queue, metrics: Arc<Metrics>) -> Self {
        let [receipt_rate, idle_rate] =
            [config.rate_limit, IDLE_REQUESTS].map(|rate| RateLimiter::direct(Quota::per_second(rate)));
        Self {
            config: config.clone(),
            notary,
            store,
            queue,
            metrics,
            receipt_rate,
            idle_rate,
            recent: Mutex::default(),
        }
    }

    pub async fn answer(&self, request: Request<Incoming>, connection: &Connection) -> Response<Body> {
        // A native app sends no origin.
        let origin = request.headers().get(header::ORIGIN).cloned();
        let is_allowed =
            |origin: &HeaderValue| self.config.allowed_origins.iter().any(|it| it.allows(origin.as_bytes()));
        let is_welcome = origin.as_ref().is_none_or(is_allowed);
        let is_preflight = request.method() == Method::OPTIONS;

        let outcome = match self.examine(request, is_welcome).await {
            Ok(Some((seal, receipt))) => connection.serving(self.record(seal, receipt)).await,
            idle => {
                if self.idle_rate.check().is_err() {
                    tokio::time::sleep(HOLD_UP).await;
                }
                idle.map(drop)
            }
        };
        self.respond(outcome, origin.filter(|_| is_welcome), is_preflight)
    }

    /// The receipt to record. A preflight has none, nor has a repeat that is remembered.
    async fn examine(&self, request: Request<Incoming>, is_welcome: bool) -> Result<Option<(Seal, Receipt)>, Refusal> {
        match (request.uri().path(), request.method()) {
            ("/ack", _) if !is_welcome => return Err(WRONG_ORIGIN),
            ("/ack", &Method::POST) => {}
            ("/ack", &Method::OPTIONS) => return Ok(None),
            ("/ack", _) => return Err(WRONG_METHOD),
            _ => return Err(NO_SUCH_PATH),
        }
        if request.body().size_hint().lower() > LARGEST_BODY as u64 {
            return Err(TOO_LARGE);
        }
        let body = to_bytes(Body::new(request.into_body()), LARGEST_BODY).await.map_err(|_| TOO_LARGE)?;
        let verified = self.notary.verify(body.trim_ascii()).ok_or(FORGED)?;
        let now = self.store.now();
        if between(verified.sent_at, now) > *self.config.max_age {
            return Err(TOO_OLD);
        }
        if self.recent.lock().contains(&verified.seal) {
            self.count("repeated");
            return Ok(None);
        }
        Ok(Some((verified.seal, Receipt { id: verified.id, sent_at: verified.sent_at, confirmed_at: now })))
    }

    async fn record(&self, seal: Seal, receipt: Receipt) -> Result<(), Refusal> {
        self.receipt_rate.check().map_err(|_| TOO_MANY)?;
        if !self.queue.record(receipt).await {
            return Err(NOT_STORED);
        }
        self.recent.lock().insert(seal);
        Ok(())
    }

    fn respond(&self, outcome: Result<(), Refusal>, origin: Option<HeaderValue>, is_preflight: bool) -> Response<Body> {
        let Refusal(status, text) = outcome.err().unwrap_or(Refusal(StatusCode::NO_CONTENT, ""));
        let mut response = Response::new(Body::from(text));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
        let mut set = |name, value| _ = headers.insert(name, HeaderValue::from_static(value));
        set(header::VARY, "Origin");
        if !text.is_empty() {
            set(header::CONTENT_TYPE, "text/plain");
        }
        match status {
            StatusCode::NO_CONTENT if is_preflight => {
                set(header::ACCESS_CONTROL_ALLOW_METHODS, "POST");
                set(header::ACCESS_CONTROL_ALLOW_HEADERS, "*");
                set(header::ACCESS_CONTROL_MAX_AGE, "86400");
            }
            StatusCode::NO_CONTENT | StatusCode::NOT_FOUND => {}
            StatusCode::METHOD_NOT_ALLOWED => set(header::ALLOW, "POST, OPTIONS"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                set(header::RETRY_AFTER, "1");
                self.count("refused");
            }
            _ => self.count("invalid"),
        }
        response
    }

    fn count(&self, result: &str) {
        self.metrics.acks.with_label_values(&[result]).inc();
    }
}

/// The seals of the receipts that were stored last.
#[derive(Default)]
struct Recent {
    newer: HashSet<Seal>,
    older: HashSet<Seal>,
}

impl Recent {
    fn contains(&self, seal: &Seal) -> bool {
        self.newer.contains(seal) || self.older.contains(seal)
    }

    fn insert(&mut self, seal: Seal) {
        if self.newer.len() == REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(seal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_receipts_are_remembered() {
        let (mut recent, seal) = (Recent::default(), |number: usize| (number as u128).to_be_bytes());
        (0..=2 * REMEMBERED).for_each(|number| recent.insert(seal(number)));
        assert!((0..=2 * REMEMBERED).all(|number| recent.contains(&seal(number)) == (number >= REMEMBERED)));
    }
}
