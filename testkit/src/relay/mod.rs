//! Runs the relay's binary as a user would.

mod command;
mod metrics;
mod process;

pub use command::{Output, RelayCommand};
pub use metrics::Metrics;
pub use process::Relay;
