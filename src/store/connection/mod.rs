//! Connections to MySQL: the address, TLS, the pool, and what is known of the server.

pub mod address;
pub mod backends;
pub mod clock;
pub mod grace;
pub mod pool;
pub mod replica;
pub mod tls;
