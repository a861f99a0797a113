//! `cargo demo`. It is a test target because Cargo then builds the relay's binary for it.

use std::process::ExitCode;

#[tokio::main]
async fn main() -> ExitCode {
    match testkit::demo::run(env!("CARGO_BIN_EXE_outbox-relay")).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
