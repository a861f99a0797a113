//! The runtime of the fakes, apart from the caller's so that a blocked test cannot delay a reply.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::Runtime;
use tokio_util::sync::{CancellationToken, DropGuard};

const BACKLOG: u32 = 8192;

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    rlimit::increase_nofile_limit(u64::MAX).expect("raise the limit on open files");
    Runtime::new().expect("start the background runtime")
});

/// A listening socket. Dropping it closes the socket and its connections.
pub(crate) struct Listener {
    pub address: SocketAddr,
    _stop: DropGuard,
}

/// Runs `serve` for each connection to `address`, until it ends or the token given to it is cancelled.
pub(crate) fn listen<F>(
    address: SocketAddr,
    serve: impl Fn(TcpStream, CancellationToken) -> F + Send + 'static,
) -> Listener
where
    F: Future<Output = ()> + Send + 'static,
{
    let _context = RUNTIME.enter();
    let bind = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let listener = bind().unwrap_or_else(|error| panic!("cannot listen on {address}: {error}"));
    let address = listener.local_addr().expect("the listener's address");
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            let Ok((stream, _)) = accepted else {
                // Out of file descriptors, most likely: let some connections end.
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            let cut = stop.child_token();
            let connection = serve(stream, cut.clone());
            tokio::spawn(cut.run_until_cancelled_owned(connection));
        }
    });
    Listener { address, _stop: guard }
}
