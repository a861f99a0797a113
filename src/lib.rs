//! Delivers the rows of a MySQL outbox table to Kafka, RabbitMQ, webhooks and FCM.
//!
//! Imports run one way: `cli`, `relay`, `http`, `health`, `intake` beside `acks`, `dispatch`, then `store` beside `destination` and `message`,
//! then `policy`, and last `row`. The library exists for the binary and its tests, and promises no stable interface.

mod acks;
pub mod cli;
pub mod config;
mod destination;
mod dispatch;
mod health;
mod http;
mod identity;
mod intake;
mod logging;
mod message;
mod metrics;
mod policy;
mod problem;
mod relay;
mod retention;
pub mod row;
pub mod store;
mod words;
