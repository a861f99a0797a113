//! What the tests, the demo and the benchmark share: a throwaway real MySQL, a fake FCM, a webhook
//! receiver, real brokers, a TCP proxy for faults, and a harness for the relay's process.
//!
//! Helpers panic with a description when something fails, since that is what a test wants. Everything
//! listens on loopback, and no process or temporary folder outlives the process that asked for it.
//!
//! ```no_run
//! use testkit::{Reply, Stack, Status};
//!
//! # async fn example() {
//! let stack = Stack::new("target/debug/outbox-relay").await;
//! let member = stack.db.add_member("token-1").await;
//! stack.fcm.reply_to("token-1", [Reply::unavailable()]);
//! let _relay = stack.relay().set("retry.backoff", r#"["100ms"]"#).start().await;
//!
//! let id = stack.db.push(member).await;
//!
//! let row = stack.db.wait_for_status(id, Status::Sent).await;
//! assert_eq!(row.retry_count, 1);
//! assert_eq!(stack.fcm.requests_for(id).len(), 2);
//! # }
//! ```

mod background;
mod cleanup;
pub mod demo;
mod fcm;
mod http;
mod kafka;
mod mysql;
mod port;
mod proxy;
mod rabbitmq;
mod relay;
mod rental;
mod stack;
mod wait;
mod webhook;

pub use cleanup::{Process, scratch_dir};
pub use fcm::{Arrival, FakeFcm, FakeFcmBuilder, FcmRequest, Refusal};
pub use http::{Gate, HttpRequest, HttpServer, Reply, SilentPort, TestCertificate};
pub use kafka::{Kafka, KafkaConsumer, KafkaNode, MockKafka, Record, maven_class_path};
pub use mysql::{Database, FakeLogin, Mysql, MysqlBuilder};
pub use nix::sys::signal::Signal;
pub use port::ReservedPort;
pub use proxy::Proxy;
pub use rabbitmq::RabbitMq;
pub use relay::{Metrics, Output, Relay, RelayCommand};
pub use rental::{OutboxRow, Push, RentalDb, Status, seoul_now};
pub use stack::{Stack, rental_config};
pub use wait::{PATIENCE, Wait, eventually, eventually_some};
pub use webhook::{FakeWebhook, WebhookRequest};
