//! An address that neither accepts nor refuses a connection, as behind a firewall that drops packets.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::port::ANY_LOOPBACK_PORT;

/// A listener whose backlog is full, so that the kernel ignores further connects.
pub struct SilentPort {
    listener: TcpListener,
    _backlog: Vec<TcpStream>,
}

impl SilentPort {
    pub async fn open() -> Self {
        let socket = TcpSocket::new_v4().expect("open a socket");
        socket.bind(ANY_LOOPBACK_PORT).expect("bind a loopback port");
        let listener = socket.listen(1).expect("listen");
        let address = listener.local_addr().expect("the listener's address");
        let mut backlog = Vec::new();
        while let Ok(stream) = timeout(Duration::from_millis(500), TcpStream::connect(address)).await {
            backlog.push(stream.expect("fill the backlog"));
        }
        Self { listener, _backlog: backlog }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().expect("the listener's address")
    }
}
