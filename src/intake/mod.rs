//! The ways in which rows come to a dispatcher: the binlog, the poller, and a freed ordering key.

mod events;
mod keys;
mod newest;
mod poller;
mod router;
mod tailer;

pub use self::{keys::follow_keys, newest::hint_newest_rows, poller::Poller, router::Router, tailer::Tailer};
