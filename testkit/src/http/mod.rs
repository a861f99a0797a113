//! The HTTP plumbing under the fake FCM and the webhook receiver.

mod reply;
mod script;
mod server;
mod silent;
mod tls;

pub use reply::{Gate, Reply};
pub(crate) use script::Script;
pub use server::{HttpRequest, HttpServer};
pub use silent::SilentPort;
pub(crate) use tls::ServerTls;
pub use tls::TestCertificate;
