//! What has happened on each connection, which hyper's pool does not tell.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use hyper::http::Extensions;
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// hyper puts it in the extensions of each reply and error.
pub struct History {
    /// Or when the connection was opened.
    last_success: Mutex<Instant>,
    has_had_a_reply: AtomicBool,
    has_read: AtomicBool,
    has_read_since_write: AtomicBool,
    /// HTTP/2 tells a request only that its connection has closed.
    read_error: OnceLock<String>,
}

impl History {
    pub fn of(connection: &Connected) -> Option<Arc<Self>> {
        let mut extensions = Extensions::new();
        connection.get_extras(&mut extensions);
        extensions.remove()
    }

    pub fn record_reply(&self) {
        self.has_had_a_reply.store(true, Relaxed);
    }

    pub fn record_success(&self, now: Instant) {
        *self.last_success.lock() = now;
    }

    pub fn time_without_success(&self) -> Duration {
        self.last_success.lock().elapsed()
    }

    pub fn has_had_a_reply(&self) -> bool {
        self.has_had_a_reply.load(Relaxed)
    }

    pub fn has_read(&self) -> bool {
        self.has_read.load(Relaxed)
    }

    pub fn read_error(&self) -> Option<&String> {
        self.read_error.get()
    }

    /// In HTTP/1.1, whether any byte of the latest request's reply has come.
    pub fn has_read_since_write(&self) -> bool {
        self.has_read_since_write.load(Relaxed)
    }
}

/// A stream that keeps a [`History`]. It lies above TLS, whose closing alert is no part of a reply.
pub struct Tracked<S> {
    stream: TokioIo<S>,
    history: Arc<History>,
    /// Whether it leads to a proxy that needs the whole URL in each request.
    is_forwarded: bool,
}

impl<S> Tracked<S> {
    pub fn new(stream: S, is_forwarded: bool) -> Self {
        let history = History {
            last_success: Instant::now().into(),
            has_had_a_reply: false.into(),
            has_read: false.into(),
            has_read_since_write: false.into(),
            read_error: OnceLock::new(),
        };
        Self { stream: TokioIo::new(stream), history: history.into(), is_forwarded }
    }
}

impl<S: Connection> Connection for Tracked<S> {
    fn connected(&self) -> Connected {
        // Without the stream's own extras, which hyper would copy for every request.
        let inner = self.stream.inner().connected();
        let connected = Connected::new().proxy(self.is_forwarded).extra(self.history.clone());
        if inner.is_negotiated_h2() { connected.negotiated_h2() } else { connected }
    }
}

impl<S: hyper::rt::Read + Unpin> AsyncRead for Tracked<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if buffer.filled().len() > before {
            self.history.has_read.store(true, Relaxed);
            self.history.has_read_since_write.store(true, Relaxed);
        } else if let Poll::Ready(Err(error)) = &result {
            self.history.read_error.get_or_init(|| error.to_string());
        }
        result
    }
}

impl<S: hyper::rt::Write + Unpin> AsyncWrite for Tracked<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.history.has_read_since_write.store(false, Relaxed);
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.history.has_read_since_write.store(false, Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
