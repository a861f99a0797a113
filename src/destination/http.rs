//! HTTP for destinations: as many HTTP/2 connections as the load needs, and bounded replies.

use std::{
    error::Error,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, ensure};
use chrono::{DateTime, Utc};
use reqwest::{
    Certificate, Client, Method, StatusCode, Url,
    header::{self, HeaderMap},
    redirect,
};

use crate::{
    config::{Dispatch, read_text},
    row::{Cause, Failure, Fault, between},
};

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

/// The only certificate authorities to trust. With none, the system's are.
pub struct Authorities(Vec<Certificate>);

impl Authorities {
    pub fn read(ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let Some(file) = ca_file else { return Ok(Self(Vec::new())) };
        let certificates = Certificate::from_pem_bundle(read_text(file)?.as_bytes()).unwrap_or_default();
        ensure!(!certificates.is_empty(), "{} holds no certificate in PEM form", file.display());
        Ok(Self(certificates))
    }
}

pub struct Http {
    url: Url,
    clients: Vec<(Client, AtomicUsize)>,
}

pub struct Reply {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// Cut at a limit, or where the connection broke.
    pub body: Vec<u8>,
}

impl Http {
    /// Errors do not quote the URL, which may hold a secret.
    pub fn new(url: &str, protocol: Protocol, authorities: &Authorities, dispatch: &Dispatch) -> anyhow::Result<Self> {
        let url = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("not a URL; it must start with https:// or http://")?;
        let is_tls = url.scheme() == "https";

        let client = || {
            let mut builder = Client::builder()
                .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                // A silent connection would otherwise time out every request put on it.
                .http2_keep_alive_interval(Duration::from_secs(5))
                .http2_keep_alive_timeout(Duration::from_secs(5));
            if !is_tls || !authorities.0.is_empty() {
                builder = builder.tls_certs_only(authorities.0.clone());
            }
            if is_tls && protocol == Protocol::Http2 {
                builder = builder.http2_prior_knowledge();
            }
            let client =
                builder.build().context("cannot set up TLS; install the system's CA certificates, or set ca_file")?;
            anyhow::Ok((client, AtomicUsize::new(0)))
        };
        let count = if is_tls {
            dispatch.max_in_flight.get().div_ceil(STREAMS_PER_CONNECTION).min(MOST_CONNECTIONS)
        } else {
            1
        };
        Ok(Self { clients: (0..count).map(|_| client()).collect::<Result<_, _>>()?, url })
    }

    pub async fn post(&self, headers: HeaderMap, body: impl Into<reqwest::Body>) -> Result<Reply, Failure> {
        // The first with room, so that a light load stays on one warm connection.
        let load = |(_, streams): &&(Client, AtomicUsize)| streams.load(Relaxed) / STREAMS_PER_CONNECTION;
        let (client, streams) = self.clients.iter().min_by_key(load).unwrap_or(&self.clients[0]);
        let _stream = Stream::open(streams);

        let mut request = reqwest::Request::new(Method::POST, self.url.clone());
        *request.headers_mut() = headers;
        *request.body_mut() = Some(body.into());
        let mut response = client.execute(request).await.map_err(transport_failure)?;
        let retry_after =
            response.headers().get(header::RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
        let mut body = Vec::new();
        while body.len() < LONGEST_REPLY
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        Ok(Reply { status: response.status(), retry_after, body })
    }

    /// Takes `user:password@` out of the URL, as the header that it stands for.
    pub fn take_basic_auth(&mut self) -> anyhow::Result<HeaderMap> {
        let request = self.clients[0].0.post(self.url.clone()).build().map_err(reqwest::Error::without_url)?;
        self.url = request.url().clone();
        Ok(request.headers().clone())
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

fn transport_failure(error: reqwest::Error) -> Failure {
    // No connection could be made, so the row had no part in it.
    let fault = if error.is_connect() { Fault::Destination } else { Fault::Transient };
    let error = error.without_url();
    let root = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
    Cause::Transport.because(fault, root.unwrap_or(&error).to_string())
}

fn parse_retry_after(value: &str) -> Option<Duration> {
    let wait = match value.trim().parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => between(Utc::now(), DateTime::parse_from_rfc2822(value).ok()?.to_utc()),
    };
    Some(wait.min(LONGEST_RETRY_AFTER))
}
