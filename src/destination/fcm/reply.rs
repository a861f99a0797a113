//! What FCM's replies mean. Its own error code decides before the HTTP status: a proxy can send any status.

use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;

use crate::{
    destination::http::Reply,
    row::{Cause, Fault, Outcome},
};

const FCM_ERROR: &str = "type.googleapis.com/google.firebase.fcm.v1.FcmError";
/// The project's quota is counted by the minute.
const QUOTA_WAIT: Duration = Duration::from_secs(60);
const LONGEST_DETAIL: usize = 300;

#[derive(Deserialize)]
struct Accepted {
    #[serde(rename = "name")]
    _name: serde::de::IgnoredAny,
}

#[derive(Deserialize)]
struct Refusal {
    error: GoogleError,
}

#[derive(Deserialize)]
struct GoogleError {
    #[serde(default)]
    message: String,
    #[serde(default)]
    details: Vec<serde_json::Value>,
}

impl GoogleError {
    fn fcm_code(&self) -> Option<&str> {
        self.details.iter().find(|detail| detail["@type"] == FCM_ERROR)?["errorCode"].as_str()
    }
}

pub fn judge(reply: &Reply, target: &str) -> Outcome {
    if reply.status.is_success() && serde_json::from_slice::<Accepted>(&reply.body).is_ok() {
        return Ok(());
    }
    let status = reply.status.as_u16();
    let error = serde_json::from_slice::<Refusal>(&reply.body).ok().map(|refusal| refusal.error);
    let detail = match &error {
        Some(error) => format!(
            "HTTP {status}: {}",
            error.message.replace(target, "[token]").chars().take(LONGEST_DETAIL).collect::<String>()
        ),
        None => format!("HTTP {status}, and the reply is not FCM's"),
    };
    let mut failure = reply.failure(detail);
    (failure.cause, failure.fault) = match (error.as_ref().and_then(GoogleError::fcm_code), status) {
        (Some("UNREGISTERED"), _) => (Cause::Unregistered, Fault::DeadToken),
        (Some("SENDER_ID_MISMATCH"), _) => (Cause::SenderIdMismatch, Fault::Unproven),
        (Some("INVALID_ARGUMENT"), _) => (Cause::InvalidArgument, Fault::Permanent),
        (Some("THIRD_PARTY_AUTH_ERROR" | "APNS_AUTH_ERROR"), _) => (Cause::ThirdPartyAuth, Fault::Recipient),
        (Some("QUOTA_EXCEEDED"), _) => (Cause::QuotaExceeded, Fault::Transient),
        (Some("INTERNAL"), _) => (Cause::Internal, Fault::Transient),
        (Some("UNAVAILABLE"), _) => (Cause::Unavailable, Fault::Transient),
        (_, 400) if error.is_some() => (Cause::InvalidArgument, Fault::Permanent),
        _ => (failure.cause, failure.fault),
    };
    if failure.cause == Cause::RateLimited {
        failure.retry_after.get_or_insert(QUOTA_WAIT);
    }
    Err(failure)
}

/// Whether a new access token may mend this.
pub fn is_access_expired(reply: &Reply, outcome: &Outcome) -> bool {
    reply.status == StatusCode::UNAUTHORIZED
        && outcome.as_ref().is_err_and(|failure| failure.cause == Cause::Credentials)
}
