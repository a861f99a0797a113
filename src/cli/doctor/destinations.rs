//! Tries a destination's credentials, where that delivers nothing.

use super::{Findings, findings::Level};
use crate::{
    config::Config,
    destination::{Destination, check_within},
    row::Fault,
};

pub async fn check(name: &str, destination: &dyn Destination, config: &Config, findings: &mut Findings) {
    let check = format!("destination {name}");
    if let Some(id) = destination.key_id() {
        findings.ok(&format!("key of {name}"), format!("its id is {id}"));
    }
    if config.is_paused(name) {
        findings.warn(&check, "it is paused, so its rows wait", "take it out of dispatch.paused, and reload");
    }
    match check_within(destination, *config.dispatch.timeout).await {
        None => findings.ok(&check, "its settings are valid; it was not tried, because that would deliver a message"),
        Some(Ok(())) => findings.ok(&check, "it answers and accepts the relay's login; nothing was delivered"),
        Some(Err(failure)) => {
            // A broker may create a topic at its first message.
            let level = if failure.fault == Fault::Configuration { Level::Warning } else { Level::Error };
            let fix = destination.advice(failure.cause);
            findings.problem(
                level,
                &check,
                failure,
                fix.unwrap_or("the fault is at the destination's end: run doctor again later"),
            );
        }
    }
}
