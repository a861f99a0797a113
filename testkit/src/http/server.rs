//! A server that answers each request with a [`Reply`].

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Reply;
use super::reply::Body;
use super::tls::ServerTls;
use crate::background::{Listener, listen};

const STREAMS_PER_CONNECTION: u32 = 100;

#[derive(Clone, Debug)]
pub struct HttpRequest {
    pub method: Method,
    pub uri: Uri,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// When the whole request had been read.
    pub arrived: Instant,
    /// The same moment on the wall clock.
    pub arrived_at: SystemTime,
    /// Connections are numbered from 0 as they are accepted.
    pub connection: usize,
}

impl HttpRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).expect("a JSON body")
    }
}

/// Plain HTTP/1.1, or TLS with HTTP/2 at 100 streams a connection (and HTTP/1.1 for clients without it).
pub struct HttpServer {
    listener: Listener,
    ca_file: Option<PathBuf>,
    shared: Arc<Shared>,
}

struct Shared {
    handler: Box<dyn Fn(HttpRequest) -> Reply + Send + Sync>,
    goaway: Notify,
    connections: AtomicUsize,
    open_connections: AtomicUsize,
    in_flight: AtomicUsize,
    peak_in_flight: AtomicUsize,
}

impl HttpServer {
    pub(crate) fn start(
        address: SocketAddr,
        tls: Option<ServerTls>,
        handler: impl Fn(HttpRequest) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            handler: Box::new(handler),
            goaway: Notify::new(),
            connections: AtomicUsize::new(0),
            open_connections: AtomicUsize::new(0),
            in_flight: AtomicUsize::new(0),
            peak_in_flight: AtomicUsize::new(0),
        });
        let (acceptor, ca_file) = tls.map(|tls| (tls.acceptor, tls.ca_file)).unzip();
        let server = shared.clone();
        let listener = listen(address, move |stream, cut| {
            let number = server.connections.fetch_add(1, Relaxed);
            server.open_connections.fetch_add(1, Relaxed);
            let connection = Arc::new(Connection { server: server.clone(), number, cut });
            let acceptor = acceptor.clone();
            async move {
                let Some(acceptor) = acceptor else {
                    return connection.serve(stream, false).await;
                };
                if let Ok(stream) = acceptor.accept(stream).await {
                    let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                    connection.serve(stream, http2).await;
                }
            }
        });
        Self { listener, ca_file, shared }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// The base URL, without a trailing slash.
    pub fn url(&self) -> String {
        let scheme = if self.ca_file.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address())
    }

    /// The authority that a client must trust, if the server speaks TLS.
    pub fn ca_file(&self) -> Option<PathBuf> {
        self.ca_file.clone()
    }

    /// Ends every open connection gracefully: GOAWAY in HTTP/2, a close after the reply in HTTP/1.1.
    pub fn goaway(&self) {
        self.shared.goaway.notify_waiters();
    }

    /// How many connections were accepted so far.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(Relaxed)
    }

    pub fn open_connections(&self) -> usize {
        self.shared.open_connections.load(Relaxed)
    }

    /// Requests that wait for their reply now.
    pub fn in_flight(&self) -> usize {
        self.shared.in_flight.load(Relaxed)
    }

    pub fn peak_in_flight(&self) -> usize {
        self.shared.peak_in_flight.load(Relaxed)
    }
}

struct Connection {
    server: Arc<Shared>,
    number: usize,
    cut: CancellationToken,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server.open_connections.fetch_sub(1, Relaxed);
    }
}

impl Connection {
    async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, http2: bool) {
        let io = TokioIo::new(stream);
        let service = service_fn(|request| self.clone().answer(request));
        if http2 {
            let connection = http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(STREAMS_PER_CONNECTION)
                .serve_connection(io, service);
            self.drive(connection, http2::Connection::graceful_shutdown).await;
        } else {
            let connection = http1::Builder::new().serve_connection(io, service);
            self.drive(connection, http1::Connection::graceful_shutdown).await;
        }
    }

    async fn drive<C: Future>(&self, connection: C, shut_down: fn(Pin<&mut C>)) {
        let mut connection = pin!(connection);
        tokio::select! {
            _ = connection.as_mut() => return,
            () = self.server.goaway.notified() => shut_down(connection.as_mut()),
        }
        connection.await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let _in_flight = InFlight::enter(&self.server);
        let reply = (self.server.handler)(HttpRequest {
            method: head.method,
            uri: head.uri,
            version: head.version,
            headers: head.headers,
            body,
            arrived: Instant::now(),
            arrived_at: SystemTime::now(),
            connection: self.number,
        });
        anyhow::ensure!(!reply.resets_stream(), "a scripted reset");
        match reply.play().await {
            Some(response) => Ok(response),
            None => {
                self.cut.cancel();
                std::future::pending().await
            }
        }
    }
}

/// Counts a request until it is answered or abandoned.
struct InFlight<'a>(&'a Shared);

impl<'a> InFlight<'a> {
    fn enter(server: &'a Shared) -> Self {
        let count = server.in_flight.fetch_add(1, Relaxed) + 1;
        server.peak_in_flight.fetch_max(count, Relaxed);
        Self(server)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}
