//! HTTP for destinations: as many HTTP/2 connections as the load needs, and bounded replies. No redirect is followed.
//!
//! It uses hyper's own client, because `reqwest`'s redirect and retry layers take a sixth of a drain's CPU time.

mod body;
mod chunks;
mod connect;
mod connection;
mod pool;
mod proxy;
mod resend;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, Utc};
use hyper::{
    Method, Request, Response, StatusCode, Uri,
    body::{Bytes, Incoming},
    header::{self, HeaderMap, HeaderName, HeaderValue},
};
use hyper_util::client::legacy;
use percent_encoding::percent_decode_str;
use tokio::sync::Semaphore;
use url::{Position, Url};

use self::{
    body::BodyReader,
    chunks::Chunks,
    connect::connector,
    connection::History,
    pool::{Pool, Route, Stream},
    resend::{Resend, causes},
};
use super::{
    tls::{self, Tls},
    too_late,
};
use crate::{
    config::Dispatch,
    problem::problem,
    row::{Cause, Failure, Fault, between},
};

const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
pub const JSON: (HeaderName, HeaderValue) = (header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
/// For a request that is sent again at once.
const MOST_TRIES: usize = 3;
const LONGEST_CONNECT: Duration = Duration::from_secs(10);
const LONGEST_BODY_WAIT: Duration = Duration::from_secs(2);
/// Many servers write a body just after its head.
const LONGEST_REASON_WAIT: Duration = Duration::from_millis(100);
/// Bodies that are read in the background at once.
const MOST_DRAINS: usize = 256;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);

/// What an `https://` server is known to speak. Plain `http://` is always HTTP/1.1.
#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http2,
    Negotiated,
}

/// What a reply's body is to the caller.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplyBody {
    /// It is waited for, briefly.
    Needed,
    /// The status decides. The caller gets what came with the head, or for a failure just after it.
    Optional,
}

pub struct Http {
    uri: Uri,
    /// What every request has.
    headers: Vec<(HeaderName, HeaderValue)>,
    pool: Pool,
    body_wait: Duration,
    drains: Arc<Semaphore>,
}

pub struct Reply {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub content_type: Option<HeaderValue>,
    /// Cut at a size limit, or where it stalled or broke off.
    pub body: Vec<u8>,
    /// Whether the body stalled or broke off.
    pub is_incomplete: bool,
}

impl Http {
    /// `user:password@` in the URL becomes basic authentication. Errors do not quote the URL.
    pub fn new(url: &str, protocol: Protocol, tls: &Tls, dispatch: &Dispatch) -> anyhow::Result<Self> {
        let url = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| problem!("not a URL"; "it must start with https:// or http://"))?;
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
        let proxy = proxy::for_uri(&uri)?;
        let proxy_login = proxy.as_ref().and_then(|proxy| proxy.basic_auth().cloned());
        // A tunnel has its login in the CONNECT, where the receiver cannot see it.
        headers.extend(proxy_login.filter(|_| !is_tls).map(|login| (header::PROXY_AUTHORIZATION, login)));
        // Both end well within a send's own limit, so that neither is taken for a row that got no reply.
        let connect_timeout = LONGEST_CONNECT.min(*dispatch.timeout / 2);
        let body_wait = LONGEST_BODY_WAIT.min(*dispatch.timeout / 4);
        let connector = connector(proxy, &uri, protocol, tls, connect_timeout)?;
        let streams = if is_tls { dispatch.max_in_flight.get().saturating_add(MOST_DRAINS) } else { 1 };
        let pool = Pool::new(connector, is_tls && protocol == Protocol::Http2, streams);
        Ok(Self { uri, headers, pool, body_wait, drains: Semaphore::new(MOST_DRAINS).into() })
    }

    /// The parts of the URL and of the login that may be secrets.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let url_parts = self.uri.path().split('/').chain(self.uri.query().unwrap_or_default().split(['&', '=']));
        let logins = self.headers.iter().filter(|(name, value)| {
            value.is_sensitive() || [header::AUTHORIZATION, header::PROXY_AUTHORIZATION].contains(name)
        });
        url_parts.chain(logins.filter_map(|(_, value)| value.to_str().ok()?.rsplit(' ').next()))
    }

    /// Those that every request has.
    pub fn headers(&self) -> &[(HeaderName, HeaderValue)] {
        &self.headers
    }

    pub fn has_header(&self, name: &HeaderName) -> bool {
        self.headers.iter().any(|(other, _)| other == name)
    }

    pub fn set_header(&mut self, name: HeaderName, value: HeaderValue) {
        self.headers.retain(|(other, _)| *other != name);
        self.headers.push((name, value));
    }

    /// Starts no request after `start_by`.
    pub async fn post(
        &self,
        headers: &[(HeaderName, HeaderValue)],
        body: Bytes,
        reply_body: ReplyBody,
        start_by: Option<Instant>,
    ) -> Result<Reply, Failure> {
        let stream = self.pool.open_stream();
        let (mut head, incoming) = self.send(&stream, headers, body, start_by).await?.into_parts();
        let retry_after =
            head.headers.get(header::RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
        let (status, content_type) = (head.status, head.headers.remove(header::CONTENT_TYPE));

        let mut reader = BodyReader::start(incoming).await;
        if reply_body == ReplyBody::Needed {
            reader.finish(self.body_wait).await;
        } else if !status.is_success() {
            reader.finish(self.body_wait.min(LONGEST_REASON_WAIT)).await;
        }
        let is_incomplete = reader.is_incomplete();
        if reply_body == ReplyBody::Optional {
            reader.drain(&self.drains, stream);
        }
        Ok(Reply { status, retry_after, content_type, body: reader.bytes, is_incomplete })
    }

    async fn send(
        &self,
        stream: &Stream,
        headers: &[(HeaderName, HeaderValue)],
        body: Bytes,
        start_by: Option<Instant>,
    ) -> Result<Response<Incoming>, Failure> {
        let mut route = Route::Pooled(stream);
        let mut last_error = None;
        for _ in 0..MOST_TRIES {
            let error = match self.pool.send(route, self.request(headers, body.clone()), start_by).await {
                Some(Ok(response)) => return Ok(response),
                Some(Err(error)) => last_error.insert(error),
                None => break,
            };
            match resend::after(error) {
                Some(Resend::OnTheSameClient) => {}
                Some(Resend::OnANewConnection) => route = Route::NewConnection,
                None => break,
            }
        }
        Err(last_error.map_or_else(too_late, transport_failure))
    }

    fn request(&self, headers: &[(HeaderName, HeaderValue)], body: Bytes) -> Request<Chunks> {
        let mut request = Request::new(Chunks(body));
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
            401 | 403 | 407 => (Cause::Credentials, Fault::Unknown),
            200..=399 | 404 | 405 | 410 => (Cause::WrongUrl, Fault::Unknown),
            429 => (Cause::RateLimited, Fault::Overload),
            500 => (Cause::Internal, Fault::Unknown),
            400..=499 => (Cause::Rejected, Fault::Unknown),
            // A proxy before a full server says 502 or 504.
            _ => (Cause::Unavailable, Fault::Overload),
        };
        cause.because(fault, detail).retry_after(self.retry_after)
    }
}

fn transport_failure(error: legacy::Error) -> Failure {
    let history = error.connect_info().and_then(History::of);
    let read_error = history.as_ref().and_then(|history| history.read_error().cloned());
    let problem = read_error.unwrap_or_else(|| causes(&error).last().unwrap_or(&error).to_string());
    // An HTTP/2 server speaks first. TLS 1.3 refuses a client after the handshake, and a reset may overtake its alert.
    let is_turned_away = error.connect_info().is_some_and(|connection| connection.is_negotiated_h2())
        && history.is_some_and(|history| !history.has_read());
    let guess =
        is_turned_away.then_some("if the receiver wants a client certificate, set client_cert_file to one it accepts");
    if let Some(fix) = tls::certificate_fix(&problem).or(guess) {
        return Cause::Transport.because(Fault::Destination, format!("{problem}; {fix}"));
    }
    // No connection could be made, so the row had no part in it. A full server may drop those that it has.
    Cause::Transport.because(if error.is_connect() { Fault::Destination } else { Fault::Overload }, problem)
}

fn parse_retry_after(value: &str) -> Option<Duration> {
    let wait = match value.trim().parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => between(Utc::now(), DateTime::parse_from_rfc2822(value).ok()?.to_utc()),
    };
    Some(wait.min(LONGEST_RETRY_AFTER))
}
