//! HTTP for destinations: as many HTTP/2 connections as the load needs, and bounded replies. No redirect is followed.

mod connect;

use std::{
    error::Error,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, Utc};
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, StatusCode, Uri,
    body::Bytes,
    header::{self, HeaderMap, HeaderName, HeaderValue},
};
use hyper_util::{
    client::legacy::{self, Client},
    rt::{TokioExecutor, TokioTimer},
};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

pub use self::connect::Authorities;
use self::connect::{Connector, connector};
use crate::{
    config::Dispatch,
    row::{Cause, Failure, Fault, between},
};

const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
pub const JSON: (HeaderName, HeaderValue) = (header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
/// For a request that the server turns away unseen.
const MOST_TRIES: usize = 3;
/// What servers commonly allow. A client never opens a second HTTP/2 connection, so there is a client for each.
const STREAMS_PER_CONNECTION: usize = 100;
const MOST_CONNECTIONS: usize = 100;
const LONGEST_REPLY: usize = 64 * 1024;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);

/// What an `https://` server is known to speak. Plain `http://` is always HTTP/1.1.
#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http2,
    Negotiated,
}

pub struct Http {
    uri: Uri,
    /// What every request has.
    headers: Vec<(HeaderName, HeaderValue)>,
    clients: Vec<(Client<Connector, Full<Bytes>>, AtomicUsize)>,
}

pub struct Reply {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// Cut at a limit, or where the connection broke.
    pub body: Vec<u8>,
}

impl Http {
    /// `user:password@` in the URL becomes basic authentication. Errors do not quote the URL.
    pub fn new(url: &str, protocol: Protocol, authorities: &Authorities, dispatch: &Dispatch) -> anyhow::Result<Self> {
        let url = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("not a URL; it must start with https:// or http://")?;
        let uri: Uri = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]).parse()?;
        let mut headers = vec![
            (header::USER_AGENT, HeaderValue::from_static(USER_AGENT)),
            (header::ACCEPT, HeaderValue::from_static("*/*")),
        ];
        if !url.username().is_empty() || url.password().is_some() {
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let login = BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>());
            headers.push((header::AUTHORIZATION, format!("Basic {login}").try_into()?));
        }

        let is_tls = url.scheme() == "https";
        let connector = connector(&uri, protocol, authorities)?;
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            // One buffer costs the kernel less than a head and a body apart.
            .http1_writev(false)
            .http2_only(is_tls && protocol == Protocol::Http2);
        // A silent connection would otherwise time out every request put on it.
        builder.http2_keep_alive_interval(Duration::from_secs(5)).http2_keep_alive_timeout(Duration::from_secs(5));
        let wanted = if is_tls { dispatch.max_in_flight.get().div_ceil(STREAMS_PER_CONNECTION) } else { 1 };
        let clients =
            (0..wanted.min(MOST_CONNECTIONS)).map(|_| (builder.build(connector.clone()), AtomicUsize::new(0)));
        Ok(Self { uri, headers, clients: clients.collect() })
    }

    pub async fn post(&self, headers: &[(HeaderName, HeaderValue)], body: Bytes) -> Result<Reply, Failure> {
        // The first with room, so that a light load stays on one warm connection.
        let load = |(_, streams): &&(_, AtomicUsize)| streams.load(Relaxed) / STREAMS_PER_CONNECTION;
        let (client, streams) = self.clients.iter().min_by_key(load).unwrap_or(&self.clients[0]);
        let _stream = Stream::open(streams);

        let mut tries = 1;
        let (head, mut frames) = loop {
            match client.request(self.request(headers, body.clone())).await {
                Err(error) if tries < MOST_TRIES && was_turned_away(&error) => tries += 1,
                response => break response.map_err(transport_failure)?.into_parts(),
            }
        };
        let retry_after =
            head.headers.get(header::RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
        let mut reply = Reply { status: head.status, retry_after, body: Vec::new() };
        while reply.body.len() < LONGEST_REPLY
            && let Some(Ok(frame)) = frames.frame().await
        {
            reply.body.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
        Ok(reply)
    }

    fn request(&self, headers: &[(HeaderName, HeaderValue)], body: Bytes) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.uri.clone());
        // Host and Content-Length are still to come.
        *request.headers_mut() = HeaderMap::with_capacity(self.headers.len() + headers.len() + 2);
        request.headers_mut().extend(self.headers.iter().chain(headers).cloned());
        request
    }
}

impl Reply {
    /// What the status alone says, for a reply that is no success.
    pub fn failure(&self, detail: String) -> Failure {
        let (cause, fault) = match self.status.as_u16() {
            401 | 403 | 407 => (Cause::Credentials, Fault::Destination),
            200..=399 | 404 | 405 | 410 => (Cause::WrongUrl, Fault::Destination),
            429 => (Cause::RateLimited, Fault::Destination),
            500 => (Cause::Internal, Fault::Transient),
            400..=499 => (Cause::Rejected, Fault::Transient),
            _ => (Cause::Unavailable, Fault::Transient),
        };
        cause.because(fault, detail).retry_after(self.retry_after)
    }
}

/// Counts a request until it ends or is abandoned.
struct Stream<'a>(&'a AtomicUsize);

impl<'a> Stream<'a> {
    fn open(streams: &'a AtomicUsize) -> Self {
        streams.fetch_add(1, Relaxed);
        Self(streams)
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

fn causes(error: &legacy::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(Some(error as &dyn Error), |&error| error.source())
}

/// Whether an HTTP/2 server has said that it did not look at the request.
fn was_turned_away(error: &legacy::Error) -> bool {
    causes(error).filter_map(|cause| cause.downcast_ref::<h2::Error>()).any(|error| {
        let reason = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        error.is_remote() && error.reason() == Some(reason)
    })
}

fn transport_failure(error: legacy::Error) -> Failure {
    // No connection could be made, so the row had no part in it.
    let fault = if error.is_connect() { Fault::Destination } else { Fault::Transient };
    Cause::Transport.because(fault, causes(&error).last().unwrap_or(&error).to_string())
}

fn parse_retry_after(value: &str) -> Option<Duration> {
    let wait = match value.trim().parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => between(Utc::now(), DateTime::parse_from_rfc2822(value).ok()?.to_utc()),
    };
    Some(wait.min(LONGEST_RETRY_AFTER))
}
