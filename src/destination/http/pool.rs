//! Which connection a request goes on, and when a connection is given up.
//!
//! An open connection stays with its host when the address moves. So one that only fails is retired, and its successor
//! looks the address up again. The last request to a failing old host starts within `RETIRE_AFTER + IDLE_TIMEOUT` of the
//! move. Connections that work are left alone.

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
use http_body_util::Full;
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
};
use hyper_util::{
    client::legacy::{
        self,
        connect::{CaptureConnection, capture_connection},
    },
    rt::{TokioExecutor, TokioTimer},
};

use super::{connect::Connector, connection::History};

/// What servers commonly allow. A client never opens a second HTTP/2 connection, so there is a client for each.
const STREAMS_PER_CONNECTION: usize = 100;
const MOST_CONNECTIONS: usize = 100;
/// A failure retires its connection if that has had no success for this long.
const RETIRE_AFTER: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

pub type Client = legacy::Client<Connector, Full<Bytes>>;

pub struct Pool {
    clients: Vec<(Client, Arc<AtomicUsize>)>,
    /// Opens a new connection for each request.
    pub unpooled: Client,
}

impl Pool {
    /// `streams` is how many HTTP/2 requests may be open at once.
    pub fn new(connector: &Connector, http2_only: bool, streams: usize) -> Self {
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            // One buffer costs the kernel less than a head and a body apart.
            .http1_writev(false)
            .http2_only(http2_only);
        // A silent connection would otherwise time out every request put on it.
        builder.http2_keep_alive_interval(Duration::from_secs(5)).http2_keep_alive_timeout(Duration::from_secs(5));
        let wanted = streams.div_ceil(STREAMS_PER_CONNECTION).clamp(1, MOST_CONNECTIONS);
        let clients = (0..wanted).map(|_| (builder.build(connector.clone()), Arc::default())).collect();
        Self { clients, unpooled: builder.pool_max_idle_per_host(0).build(connector.clone()) }
    }

    /// The first client with room, so that a light load stays on one warm connection.
    pub fn pick(&self) -> (&Client, Stream) {
        let load = |(_, streams): &&(_, Arc<AtomicUsize>)| streams.load(Relaxed) / STREAMS_PER_CONNECTION;
        let (client, streams) = self.clients.iter().min_by_key(load).unwrap_or(&self.clients[0]);
        streams.fetch_add(1, Relaxed);
        (client, Stream(streams.clone()))
    }
}

/// Counts a request until it ends or is abandoned.
pub struct Stream(Arc<AtomicUsize>);

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// One try, up to the reply's head. `None` if `start_by` passed before the request had a connection.
pub async fn send(
    client: &Client,
    mut request: Request<Full<Bytes>>,
    start_by: Option<Instant>,
) -> Option<Result<Response<Incoming>, legacy::Error>> {
    let mut guard = RetireGuard { connection: capture_connection(&mut request), has_succeeded: false };
    let mut response = client.request(request);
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
        history.record_reply(response.status());
        guard.has_succeeded = response.status().is_success();
    }
    Some(result)
}

/// Acts when it is dropped, because a request that times out is dropped.
struct RetireGuard {
    connection: CaptureConnection,
    has_succeeded: bool,
}

impl Drop for RetireGuard {
    fn drop(&mut self) {
        if !self.has_succeeded
            && let Some(connection) = &*self.connection.connection_metadata()
            && History::of(connection).is_some_and(|history| history.time_without_success() >= RETIRE_AFTER)
        {
            // It gets no new request. Those in flight go on.
            connection.poison();
        }
    }
}
