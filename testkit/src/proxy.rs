//! A TCP proxy that breaks connections on demand.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::watch;

use crate::background::{Listener, listen};
use crate::port::ANY_LOOPBACK_PORT;

/// Forwards a loopback port to a server.
pub struct Proxy {
    listener: Listener,
    state: Arc<watch::Sender<State>>,
}

/// Connections are numbered as they are accepted, so a bound selects all older ones.
struct State {
    target: SocketAddr,
    accepted: u64,
    cut_below: u64,
    stalled_below: u64,
    refusing: bool,
    bytes_until_cut: Option<usize>,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Self {
        let state = Arc::new(watch::Sender::new(State {
            target,
            accepted: 0,
            cut_below: 0,
            stalled_below: 0,
            refusing: false,
            bytes_until_cut: None,
        }));
        let shared = state.clone();
        let listener = listen(ANY_LOOPBACK_PORT, move |client, _| {
            let mut number = 0;
            shared.send_modify(|state| {
                number = state.accepted;
                state.accepted += 1;
            });
            Link { state: shared.clone(), number }.run(client)
        });
        Self { listener, state }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// How many connections were accepted so far.
    pub fn connections(&self) -> u64 {
        self.state.borrow().accepted
    }

    /// Closes the open connections. New ones work.
    pub fn cut_all(&self) {
        self.state.send_modify(State::cut_all);
    }

    /// Closes the open connections, and new ones as they come, until [`resume`](Self::resume).
    pub fn refuse(&self) {
        self.state.send_modify(|state| {
            state.refusing = true;
            state.cut_all();
        });
    }

    /// The open connections go silent without closing: not even a close gets through. New ones work.
    pub fn stall_existing(&self) {
        self.state.send_modify(|state| state.stalled_below = state.accepted);
    }

    /// Open and new connections go silent, until [`resume`](Self::resume).
    pub fn stall_all(&self) {
        self.state.send_modify(|state| state.stalled_below = u64::MAX);
    }

    /// Ends a stall or a refusal. What was held back is delivered.
    pub fn resume(&self) {
        self.state.send_modify(|state| {
            state.stalled_below = 0;
            state.refusing = false;
        });
    }

    /// New connections go to `target`. Open ones stay where they are.
    pub fn retarget(&self, target: SocketAddr) {
        self.state.send_modify(|state| state.target = target);
    }

    /// Once `bytes` more have gone from the server to its clients, closes all open connections, once.
    pub fn cut_after(&self, bytes: usize) {
        self.state.send_modify(|state| state.bytes_until_cut = Some(bytes));
    }

    /// Whether a [`cut_after`](Self::cut_after) has yet to happen.
    pub fn cut_is_pending(&self) -> bool {
        self.state.borrow().bytes_until_cut.is_some()
    }
}

impl State {
    fn cut_all(&mut self) {
        self.cut_below = self.accepted;
    }
}

struct Link {
    state: Arc<watch::Sender<State>>,
    number: u64,
}

impl Link {
    async fn run(self, client: TcpStream) {
        tokio::select! {
            biased;
            () = self.until(|state| state.refusing || self.number < state.cut_below) => {}
            _ = self.forward(client) => {}
        }
    }

    async fn forward(&self, mut client: TcpStream) -> io::Result<()> {
        self.until_flowing().await;
        let target = self.state.borrow().target;
        let mut server = TcpStream::connect(target).await?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        tokio::try_join!(self.pump(from_client, to_server, false), self.pump(from_server, to_client, true))?;
        Ok(())
    }

    async fn pump(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, metered: bool) -> io::Result<()> {
        let mut buffer = vec![0; 32 * 1024];
        loop {
            let read = from.read(&mut buffer).await;
            self.until_flowing().await;
            let length = read?;
            if length == 0 {
                return to.shutdown().await;
            }
            let last_bytes = if metered { self.meter(length) } else { None };
            let written = to.write_all(&buffer[..last_bytes.unwrap_or(length)]).await;
            if last_bytes.is_some() {
                self.state.send_modify(State::cut_all);
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            written?;
        }
    }

    /// Counts `length` bytes. If the cut falls among them, returns how many may still pass.
    fn meter(&self, length: usize) -> Option<usize> {
        let mut last_bytes = None;
        self.state.send_if_modified(|state| {
            last_bytes = state.bytes_until_cut.take_if(|left| *left <= length);
            state.bytes_until_cut = state.bytes_until_cut.map(|left| left - length);
            false
        });
        last_bytes
    }

    async fn until_flowing(&self) {
        self.until(|state| self.number >= state.stalled_below).await;
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        self.state.subscribe().wait_for(condition).await.ok();
    }
}
