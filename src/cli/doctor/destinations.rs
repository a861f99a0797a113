//! Tries a destination's credentials, where that delivers nothing.

use std::time::Duration;

use super::Findings;
use crate::{destination::Destination, row::Cause};

const NETWORK: &str = "check DNS, the firewall and HTTPS_PROXY from this host";

pub async fn check(name: &str, destination: &dyn Destination, timeout: Duration, findings: &mut Findings) {
    let check = format!("destination {name}");
    let Some(trial) = destination.check() else {
        return findings.ok(&check, "its settings are valid; it was not tried, because that would deliver a message");
    };
    match tokio::time::timeout(timeout, trial).await {
        Ok(Ok(())) => findings.ok(&check, "it accepted a validate_only request"),
        Ok(Err(failure)) => findings.fail(&check, &failure, fix(failure.cause)),
        Err(_) => findings.fail(&check, "no reply within dispatch.timeout", NETWORK),
    }
}

fn fix(cause: Cause) -> &'static str {
    match cause {
        Cause::Credentials => {
            "use a current key of an account that may send messages, enable the FCM API, and check this host's clock"
        }
        Cause::WrongUrl => "check fcm.endpoint, and the key's project_id and token_uri",
        Cause::Transport | Cause::Timeout => NETWORK,
        _ => "the fault is at the destination's end: run doctor again later",
    }
}
