//! Times a subcommand.

use std::time::Instant;

use crate::{
    figures::{Figures, Metric, milliseconds},
    stage::Stage,
};

/// From the launch of a subcommand to its exit.
pub(super) async fn time(stage: &Stage, arguments: &[&str]) -> Figures {
    time_allowing(stage, arguments, &[0]).await
}

/// A search may also end at its limit on rows read.
pub(super) async fn time_search(stage: &Stage, arguments: &[&str]) -> Figures {
    time_allowing(stage, arguments, &[0, 4]).await
}

async fn time_allowing(stage: &Stage, arguments: &[&str], exit_codes: &[i32]) -> Figures {
    // A capped purge would stop before its work is done.
    let mut command = stage.command.clone().set("retention.max_batches", 0).command(arguments);
    let started = Instant::now();
    let output = tokio::task::spawn_blocking(move || command.output()).await;
    let elapsed = started.elapsed();
    let output = output.expect("wait for the relay").expect("run the relay");
    assert!(
        output.status.code().is_some_and(|code| exit_codes.contains(&code)),
        "{arguments:?} failed ({}): {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    [(Metric::ElapsedMs, milliseconds(elapsed))].into()
}
