//! The receipt listener's routes.
//!
//! A receipt is checked before it counts against `acks.rate_limit`, and so is a recent repeat. Neither a forger nor
//! the holder of one true receipt can use up the limit, or reach MySQL.

use std::{collections::HashSet, convert::Infallible, num::NonZeroU32, sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    body::Bytes,
    extract::{Request, State},
    http::{Method, StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::post,
};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tower_http::{
    cors::{AllowOrigin, Any, CorsLayer},
    limit::RequestBodyLimitLayer,
};

use super::{connections::Connection, recorder::Queue};
use crate::{
    config::Acks,
    message::{ReceiptSigner, Signature},
    metrics::Metrics,
    row::between,
    store::{Store, receipts::Receipt},
};

/// Twice the longest receipt.
const LARGEST_BODY: usize = 2048;
/// Past this many requests a second that record nothing, each is held up, which slows its connection.
const IDLE_REQUESTS: NonZeroU32 = NonZeroU32::new(1000).unwrap();
const DELAY: Duration = Duration::from_millis(250);
/// Between this many and twice as many of the last receipts are remembered.
const REMEMBERED: usize = 20_000;

/// Why a request failed, in words for whoever writes the client.
type Rejection = (StatusCode, &'static str);

const NO_SUCH_PATH: Rejection = (StatusCode::NOT_FOUND, "receipts go to /ack\n");
const WRONG_ORIGIN: Rejection = (StatusCode::FORBIDDEN, "this origin is not in acks.allowed_origins\n");
const FORGED: Rejection = (StatusCode::BAD_REQUEST, "the body must be a message's `receipt`, as it came\n");
const TOO_OLD: Rejection = (StatusCode::GONE, "the receipt is older than acks.max_age\n");
const TOO_MANY: Rejection = (StatusCode::TOO_MANY_REQUESTS, "too many receipts; try again\n");
const NOT_STORED: Rejection = (StatusCode::SERVICE_UNAVAILABLE, "the receipt was not stored; try again\n");

/// Marks the answer to a true receipt that was not a recent repeat.
#[derive(Clone)]
struct NewReceipt;

pub struct AckHandler {
    config: Acks,
    receipt_signer: Arc<ReceiptSigner>,
    store: Arc<Store>,
    queue: Queue,
    metrics: Arc<Metrics>,
    receipt_rate: DefaultDirectRateLimiter,
    idle_rate: DefaultDirectRateLimiter,
    recent: Mutex<Recent>,
}

impl AckHandler {
    pub fn new(
        config: &Acks,
        receipt_signer: Arc<ReceiptSigner>,
        store: Arc<Store>,
        queue: Queue,
        metrics: Arc<Metrics>,
    ) -> Self {
        let [receipt_rate, idle_rate] =
            [config.rate_limit, IDLE_REQUESTS].map(|rate| RateLimiter::direct(Quota::per_second(rate)));
        Self {
            config: config.clone(),
            receipt_signer,
            store,
            queue,
            metrics,
            receipt_rate,
            idle_rate,
            recent: Mutex::default(),
        }
    }

    /// Each request must have its [`Connection`] as an extension.
    pub fn into_routes(self) -> Router {
        let handler = Arc::new(self);
        let cors = CorsLayer::new().allow_origin(AllowOrigin::mirror_request()).allow_methods(Method::POST);
        let ack = post(take_receipt)
            .route_layer(RequestBodyLimitLayer::new(LARGEST_BODY))
            .layer::<_, Infallible>(cors.allow_headers(Any).max_age(Duration::from_hours(24)))
            .layer(from_fn_with_state(handler.clone(), check_origin));
        let routes = Router::new().route("/ack", ack).fallback(async || NO_SUCH_PATH);
        routes.layer(from_fn_with_state(handler.clone(), count_and_slow_down)).with_state(handler)
    }

    async fn record(&self, signature: Signature, receipt: Receipt) -> Result<(), Rejection> {
        self.receipt_rate.check().map_err(|_| TOO_MANY)?;
        if !self.queue.record(receipt).await {
            return Err(NOT_STORED);
        }
        self.recent.lock().insert(signature);
        Ok(())
    }

    fn count(&self, result: &str) {
        self.metrics.acks.with_label_values(&[result]).inc();
    }
}

async fn take_receipt(
    State(handler): State<Arc<AckHandler>>,
    Extension(connection): Extension<Arc<Connection>>,
    body: Bytes,
) -> Result<Response, Rejection> {
    let (verified, now) = (handler.receipt_signer.verify(body.trim_ascii()).ok_or(FORGED)?, handler.store.now());
    if between(verified.sent_at, now) > *handler.config.max_age {
        return Err(TOO_OLD);
    }
    if handler.recent.lock().contains(&verified.signature) {
        handler.count("repeated");
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let receipt = Receipt { id: verified.id, sent_at: verified.sent_at, confirmed_at: now };
    let recorded = connection.serving(handler.record(verified.signature, receipt)).await;
    let answer =
        recorded.map(|()| StatusCode::NO_CONTENT).map_err(|rejection| ([(header::RETRY_AFTER, "1")], rejection));
    Ok((Extension(NewReceipt), answer).into_response())
}

/// CORS alone only hides the answer from a page, and would still let its request through. A native app sends no origin.
async fn check_origin(State(handler): State<Arc<AckHandler>>, request: Request, next: Next) -> Response {
    let allowed = &handler.config.allowed_origins;
    match request.headers().get(header::ORIGIN) {
        Some(origin) if !allowed.iter().any(|it| it.allows(origin.as_bytes())) => WRONG_ORIGIN.into_response(),
        _ => next.run(request).await,
    }
}

async fn count_and_slow_down(State(handler): State<Arc<AckHandler>>, request: Request, next: Next) -> Response {
    let response = next.run(request).await;
    match response.status().as_u16() {
        200..300 | 404 | 405 => {}
        429 | 503 => handler.count("refused"),
        _ => handler.count("invalid"),
    }
    if response.extensions().get::<NewReceipt>().is_none() && handler.idle_rate.check().is_err() {
        tokio::time::sleep(DELAY).await;
    }
    response
}

/// The signatures of the receipts that were stored last.
#[derive(Default)]
struct Recent {
    newer: HashSet<Signature>,
    older: HashSet<Signature>,
}

impl Recent {
    fn contains(&self, signature: &Signature) -> bool {
        self.newer.contains(signature) || self.older.contains(signature)
    }

    fn insert(&mut self, signature: Signature) {
        if self.newer.len() == REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(signature);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_receipts_are_remembered() {
        let (mut recent, signature) = (Recent::default(), |number: usize| (number as u128).to_be_bytes());
        (0..=2 * REMEMBERED).for_each(|number| recent.insert(signature(number)));
        assert!((0..=2 * REMEMBERED).all(|number| recent.contains(&signature(number)) == (number >= REMEMBERED)));
    }
}
