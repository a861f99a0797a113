//! Which connection a request goes on, and when a connection is given up.
//!
//! An open connection stays with its host when the address moves. So one that only fails is retired, and its successor
//! looks the address up again. Connections that work are left alone.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use hyper::{Request, Response, body::Incoming};
use hyper_util::{
    client::legacy::{
        self,
        connect::{CaptureConnection, Connected, capture_connection},
    },
    rt::{TokioExecutor, TokioTimer},
};
use parking_lot::Mutex;

use super::{
    chunks::{CHUNK, Chunks},
    connect::Connector,
    connection::History,
};

/// What servers commonly allow. A client never opens a second HTTP/2 connection, so there is a client for each.
const STREAMS_PER_CONNECTION: usize = 100;
const MOST_CONNECTIONS: usize = 100;
/// A failure retires its connection if that has had no success for this long.
const RETIRE_AFTER: Duration = Duration::from_secs(5);
/// Bounds how long an unused connection can still lead to an old host.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

type Client = legacy::Client<Connector, Chunks>;

pub struct Pool {
    builder: legacy::Builder,
    connector: Connector,
    clients: Vec<Slot>,
    /// Opens a new connection for each request.
    unpooled: Client,
    /// Or when the clients were made.
    last_success: Mutex<Instant>,
}

struct Slot {
    client: Mutex<Client>,
    streams: Arc<AtomicUsize>,
}

/// A request's place on one of the clients. It counts until the request ends or is abandoned.
pub struct Stream {
    client: usize,
    streams: Arc<AtomicUsize>,
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.streams.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy)]
pub enum Route<'a> {
    Pooled(&'a Stream),
    NewConnection,
}

impl Pool {
    /// `streams` is how many HTTP/2 requests may be open at once.
    pub fn new(connector: Connector, http2_only: bool, streams: usize) -> Self {
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            // One buffer costs the kernel less than a head and a body apart.
            .http1_writev(false)
            .http1_max_buf_size(CHUNK)
            .http2_only(http2_only);
        // A silent connection would otherwise time out every request put on it.
        builder.http2_keep_alive_interval(Duration::from_secs(5)).http2_keep_alive_timeout(Duration::from_secs(5));
        let wanted = streams.div_ceil(STREAMS_PER_CONNECTION).clamp(1, MOST_CONNECTIONS);
        let slot = |_| Slot { client: builder.build(connector.clone()).into(), streams: Arc::default() };
        let clients = (0..wanted).map(slot).collect();
        let unpooled = builder.clone().pool_max_idle_per_host(0).build(connector.clone());
        Self { builder, connector, clients, unpooled, last_success: Instant::now().into() }
    }

    /// On the first client with room, so that a light load stays on one warm connection.
    pub fn open_stream(&self) -> Stream {
        let load = |&client: &usize| self.clients[client].streams.load(Relaxed) / STREAMS_PER_CONNECTION;
        let client = (0..self.clients.len()).min_by_key(load).unwrap_or(0);
        let streams = self.clients[client].streams.clone();
        streams.fetch_add(1, Relaxed);
        Stream { client, streams }
    }

    /// One try, up to the reply's head. `None` if `start_by` passed before the request had a connection.
    pub async fn send(
        &self,
        route: Route<'_>,
        mut request: Request<Chunks>,
        start_by: Option<Instant>,
    ) -> Option<Result<Response<Incoming>, legacy::Error>> {
        let mut guard = RetireGuard { pool: self, connection: capture_connection(&mut request), has_succeeded: false };
        let mut response = match route {
            Route::Pooled(stream) => self.clients[stream.client].client.lock().request(request),
            Route::NewConnection => self.unpooled.request(request),
        };
        // hyper hands the request to a connection only while it is polled, so a look at the clock does for a timer.
        let result = poll_fn(|cx| {
            let is_waiting = guard.connection.connection_metadata().is_none();
            if is_waiting && start_by.is_some_and(|start_by| Instant::now() >= start_by) {
                return Poll::Ready(None);
            }
            response.poll_unpin(cx).map(Some)
        })
        .await?;
        if let Ok(response) = &result
            && let Some(history) = response.extensions().get::<Arc<History>>()
        {
            history.record_reply();
            if response.status().is_success() {
                let now = Instant::now();
                history.record_success(now);
                *self.last_success.lock() = now;
                guard.has_succeeded = true;
            }
        }
        Some(result)
    }

    /// Retired connections get no new request. Those in flight go on.
    fn retire_after_failure(&self, connection: &Connected) {
        if History::of(connection).is_some_and(|history| history.time_without_success() >= RETIRE_AFTER) {
            connection.poison();
        }
        // If none works, the idle ones go too. A pause's few probes would otherwise try them one by one.
        let mut last_success = self.last_success.lock();
        if last_success.elapsed() >= RETIRE_AFTER {
            *last_success = Instant::now();
            for slot in &self.clients {
                *slot.client.lock() = self.builder.build(self.connector.clone());
            }
        }
    }
}

/// Acts when it is dropped, because a request that times out is dropped.
struct RetireGuard<'a> {
    pool: &'a Pool,
    connection: CaptureConnection,
    has_succeeded: bool,
}

impl Drop for RetireGuard<'_> {
    fn drop(&mut self) {
        if !self.has_succeeded
            && let Some(connection) = &*self.connection.connection_metadata()
        {
            self.pool.retire_after_failure(connection);
        }
    }
}
