//! Ports for programs that cannot pick their own, or that must come back on the same one.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ephemeral ranges, so the kernel never hands one to an outgoing connection.
const PORTS: Range<u16> = 12_000..32_000;

pub(crate) const ANY_LOOPBACK_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// A free loopback TCP port that no other user of this crate, in any process, takes meanwhile.
/// Nothing listens on it until its holder starts something there.
pub struct ReservedPort {
    /// The UDP port of the same number serves as a lock that the kernel releases for us.
    lock: UdpSocket,
}

impl ReservedPort {
    pub fn find() -> Self {
        let offset = std::process::id() as usize * 61 % PORTS.len();
        let mut candidates = PORTS.cycle().skip(offset).take(PORTS.len());
        let reserve = |port| {
            let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
            Some(Self { lock })
        };
        candidates.find_map(reserve).expect("a free loopback port")
    }

    pub fn address(&self) -> SocketAddr {
        self.lock.local_addr().expect("the reserved address")
    }
}
