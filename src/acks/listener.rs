//! The public listener. It has a thread of its own, so that no flood of requests takes turns from delivery.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::Router;
use hyper::{Request, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;

use super::connections::{Connection, Connections};
use crate::config::Acks;

const LARGEST_HEAD: usize = 16 * 1024;
/// A push to many devices brings their connections at once.
const ACCEPT_BACKLOG: u32 = 4096;
/// The listener takes at most the limit on open files divided by this, and leaves the rest to delivery.
const FILES_DIVISOR: u64 = 4;
const AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(10);

pub struct Listener {
    socket: std::net::TcpListener,
    connections: Connections,
    routes: Router,
    stopping: CancellationToken,
}

impl Listener {
    pub fn new(
        config: &Acks,
        socket: std::net::TcpListener,
        routes: Router,
        stopping: CancellationToken,
    ) -> anyhow::Result<Self> {
        let files = rlimit::Resource::NOFILE.get_soft().context("cannot read the limit on open files")?;
        let max_connections = u64::from(config.max_connections.get()).min(files / FILES_DIVISOR) as usize;
        tracing::info!(address = %socket.local_addr()?, max_connections, "taking receipts");
        Ok(Self { socket, connections: Connections::new(max_connections), routes, stopping })
    }

    pub async fn run(self) {
        let thread = tokio::task::spawn_blocking(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.accept())
        });
        if let Err(error) = thread.await.map_err(io::Error::from).flatten() {
            tracing::error!(%error, "the receipt listener failed");
        }
    }

    async fn accept(self) -> io::Result<()> {
        let Self { socket, connections, routes, stopping } = self;
        let (listener, open) = (TcpListener::from_std(socket)?, TaskTracker::new());
        let accepting = async {
            loop {
                // A connection that was reset in the queue, or no file to spare: both pass.
                let Ok((stream, _)) = listener.accept().await else {
                    tokio::time::sleep(AFTER_FAILED_ACCEPT).await;
                    continue;
                };
                open.spawn(serve(stream, connections.admit().await, routes.clone(), stopping.clone()));
            }
        };
        stopping.run_until_cancelled(accepting).await;
        drop(listener);
        open.close();
        open.wait().await;
        Ok(())
    }
}

pub fn bind(address: SocketAddr) -> anyhow::Result<std::net::TcpListener> {
    listen(address).with_context(|| format!("cannot listen on {address}; change acks.listen"))
}

fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Otherwise the kernel keeps megabytes of answers for each client that reads none.
    socket.set_send_buffer_size(LARGEST_HEAD as u32)?;
    socket.set_recv_buffer_size(LARGEST_HEAD as u32)?;
    socket.bind(address)?;
    socket.listen(ACCEPT_BACKLOG)?.into_std()
}

/// A connection's errors are its client's, and logging them would let anyone fill the log.
async fn serve(stream: TcpStream, connection: Connection, routes: Router, stopping: CancellationToken) {
    let (connection, routes) = (&Arc::new(connection), &routes);
    let service = service_fn(|mut request: Request<_>| async move {
        request.extensions_mut().insert(connection.clone());
        let response = routes.clone().oneshot(request).await;
        connection.note_progress();
        response
    });
    // A client that shuts its side after the request still gets its receipt recorded.
    let exchange = http1::Builder::new()
        .max_header_size(LARGEST_HEAD)
        .max_buf_size(LARGEST_HEAD)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    tokio::pin!(exchange);
    tokio::select! {
        _ = &mut exchange => {}
        () = connection.unwanted() => {}
        () = stopping.cancelled() => if connection.is_serving() {
            exchange.as_mut().graceful_shutdown();
            tokio::select! {
                _ = exchange => {}
                () = connection.unwanted() => {}
            }
        }
    }
}
