//! The operator's commands.

pub mod doctor;
mod editing;
mod init;
mod preview;
mod reading;
mod runbook;
mod searching;
pub mod tables;

use testkit::{Output, RelayCommand};

/// Runs a command line whose arguments hold no spaces.
pub async fn run(relay: &RelayCommand, line: &str) -> Output {
    relay.output(&line.split_whitespace().collect::<Vec<_>>()).await
}

#[track_caller]
fn assert_refused(output: &Output, code: i32, hint: &str) {
    assert!(output.code == Some(code) && output.stderr.contains(hint), "expected {code} and {hint:?}: {output:?}");
}
