//! What a fake does with a request.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use http_body_util::{Either, Full, StreamBody};
use hyper::Response;
use hyper::body::Frame;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

pub(super) type Body = Either<Full<Bytes>, StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>>;

/// Holds replies back until it is opened.
#[derive(Clone, Debug, Default)]
pub struct Gate(CancellationToken);

impl Gate {
    pub fn closed() -> Self {
        Self::default()
    }

    /// Releases the replies held so far, and lets later ones through.
    pub fn open(&self) {
        self.0.cancel();
    }
}

/// A scripted reply, such as `Reply::unavailable().retry_after(2).after(delay)`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reply {
    status: Option<u16>,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
    delay: Duration,
    gate: Option<Gate>,
    lost: bool,
    resets_stream: bool,
    pace: Pace,
}

/// How the body follows the head.
#[derive(Clone, Debug, Default)]
enum Pace {
    #[default]
    AtOnce,
    HeldBy(Gate),
    Endless,
}

impl Reply {
    /// 200. The fake FCM adds the message's name.
    pub fn ok() -> Self {
        Self::status(200)
    }

    /// A status with an empty body.
    pub fn status(status: u16) -> Self {
        Self { status: Some(status), ..Self::default() }
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Self::status(status).json_body(body.to_string())
    }

    /// An error page, as from a proxy or Google's front end.
    pub fn html(status: u16) -> Self {
        Self::status(status)
            .header("content-type", "text/html; charset=UTF-8")
            .body(format!("<!DOCTYPE html>\n<html><title>Error {status}</title><p>Error {status}</html>"))
    }

    /// Never answers, and does not accept the message.
    pub fn hang() -> Self {
        Self::default().held_by(&Gate::closed())
    }

    /// Closes the connection, with all its streams, and does not accept the message.
    pub fn drop_connection() -> Self {
        Self::default()
    }

    /// Resets the request's HTTP/2 stream, and does not accept the message. The connection stays open.
    pub fn reset_stream() -> Self {
        Self { resets_stream: true, ..Self::default() }
    }

    /// Records this reply but closes the connection instead of sending it: with [`ok`](Self::ok),
    /// the message is accepted and its sender never learns so.
    pub fn lost(mut self) -> Self {
        self.lost = true;
        self
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    /// Seconds, or an HTTP date.
    pub fn retry_after(self, value: impl ToString) -> Self {
        self.header("retry-after", value)
    }

    pub fn after(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// The request is recorded at once, and answered when the gate opens.
    pub fn held_by(mut self, gate: &Gate) -> Self {
        self.gate = Some(gate.clone());
        self
    }

    /// The head goes at once. The body follows, with no stated length, when the gate opens.
    pub fn body_held_by(mut self, gate: &Gate) -> Self {
        self.pace = Pace::HeldBy(gate.clone());
        self
    }

    /// The head goes, and the body never does.
    pub fn stalled_body(self) -> Self {
        self.body_held_by(&Gate::closed())
    }

    /// The body is spaces without end.
    pub fn endless_body(mut self) -> Self {
        self.pace = Pace::Endless;
        self
    }

    /// `None` for [`hang`](Self::hang) and [`drop_connection`](Self::drop_connection).
    pub fn status_code(&self) -> Option<u16> {
        self.status
    }

    pub fn is_success(&self) -> bool {
        matches!(self.status, Some(200..300))
    }

    pub fn is_lost(&self) -> bool {
        self.lost
    }

    pub fn body_text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub(crate) fn is_bare_ok(&self) -> bool {
        self.status == Some(200) && self.body.is_empty()
    }

    pub(crate) fn json_body(self, body: String) -> Self {
        self.header("content-type", "application/json; charset=UTF-8").body(body)
    }

    pub(super) fn resets_stream(&self) -> bool {
        self.resets_stream
    }

    /// Waits as scripted. `None` means that the connection is to be closed.
    pub(super) async fn play(self) -> Option<Response<Body>> {
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        if let Some(gate) = &self.gate {
            gate.0.cancelled().await;
        }
        let mut response = Response::builder().status(self.status.filter(|_| !self.lost)?);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        let streamed =
            |chunks: BoxStream<'static, Bytes>| Either::Right(StreamBody::new(chunks.map(Frame::data).map(Ok).boxed()));
        let body = match self.pace {
            Pace::AtOnce => Either::Left(Full::new(self.body)),
            Pace::HeldBy(gate) => {
                streamed(stream::once(gate.0.cancelled_owned()).map(move |()| self.body.clone()).boxed())
            }
            Pace::Endless => streamed(stream::repeat(Bytes::from_static(&[b' '; 1024])).boxed()),
        };
        Some(response.body(body).expect("a valid scripted reply"))
    }
}
