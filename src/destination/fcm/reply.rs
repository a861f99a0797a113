//! What FCM's replies mean. Its own error code decides before the HTTP status: a proxy can send any status.

use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;

use crate::{
    destination::http::Reply,
    row::{Cause, Fault, Outcome},
};

const FCM_ERROR: &str = "type.googleapis.com/google.firebase.fcm.v1.FcmError";
const BAD_REQUEST: &str = "type.googleapis.com/google.rpc.BadRequest";
/// Quotas are counted by the minute, and Google asks for at least that wait.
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

    fn blames_token(&self) -> bool {
        let bad_requests = self.details.iter().filter(|detail| detail["@type"] == BAD_REQUEST);
        let mut violations = bad_requests.filter_map(|detail| detail["fieldViolations"].as_array()).flatten();
        violations.any(|violation| violation["field"] == "message.token")
    }
}

pub fn classify(reply: &Reply, token: Option<&str>) -> Outcome {
    if reply.status.is_success() && is_fcms_success(reply) {
        return Ok(());
    }
    let status = reply.status.as_u16();
    let error = serde_json::from_slice::<Refusal>(&reply.body).ok().map(|refusal| refusal.error);
    let mut failure = reply.failure(format!("HTTP {status}"));
    (failure.cause, failure.fault) = match (error.as_ref().and_then(GoogleError::fcm_code), failure.cause) {
        (Some("UNREGISTERED"), _) => (Cause::Unregistered, Fault::DeadToken),
        (Some("SENDER_ID_MISMATCH"), _) => (Cause::SenderIdMismatch, Fault::SuspectKey),
        // A load query that selects the wrong column gets this for every token, as a wrong key gets the mismatch.
        (Some("INVALID_ARGUMENT") | None, _) if error.as_ref().is_some_and(GoogleError::blames_token) => {
            (Cause::InvalidArgument, Fault::SuspectKey)
        }
        (Some("INVALID_ARGUMENT"), _) => (Cause::InvalidArgument, Fault::Permanent),
        (Some("THIRD_PARTY_AUTH_ERROR" | "APNS_AUTH_ERROR"), _) => (Cause::ThirdPartyAuth, Fault::Row),
        (Some("QUOTA_EXCEEDED"), _) => (Cause::QuotaExceeded, Fault::Overload),
        (Some("INTERNAL"), _) => (Cause::Internal, Fault::Unknown),
        (Some("UNAVAILABLE"), _) => (Cause::Unavailable, Fault::Overload),
        _ if status == 400 && error.is_some() => (Cause::InvalidArgument, Fault::Permanent),
        // FCM gives a code of its own to whatever is about one message. These are the login, the URL and the project.
        (_, cause @ (Cause::Credentials | Cause::WrongUrl | Cause::RateLimited)) => (cause, Fault::Destination),
        (_, cause) => (cause, failure.fault),
    };
    if matches!(failure.cause, Cause::RateLimited | Cause::QuotaExceeded) {
        failure.retry_after.get_or_insert(QUOTA_WAIT);
    }
    let Some(GoogleError { message, .. }) = error else {
        failure.detail += ", and the reply is not FCM's";
        return Err(failure);
    };
    let message = token.map_or_else(|| message.clone(), |token| message.replace(token, "[token]"));
    // A complaint about a message may quote it. Others say what is wrong with the set-up, which the log needs.
    if failure.cause == Cause::InvalidArgument {
        return Err(failure.with_reason(&message));
    }
    failure.detail += &format!(": {message:.LONGEST_DETAIL$}");
    Err(failure)
}

/// If the body never came in full, the content type tells it from the page of a proxy or a wrong URL.
fn is_fcms_success(reply: &Reply) -> bool {
    let is_json = || reply.content_type.as_ref().is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    serde_json::from_slice::<Accepted>(&reply.body).is_ok() || (reply.is_incomplete && is_json())
}

/// Whether a new access token may fix this.
pub fn is_access_expired(reply: &Reply, outcome: &Outcome) -> bool {
    reply.status == StatusCode::UNAUTHORIZED
        && outcome.as_ref().is_err_and(|failure| failure.cause == Cause::Credentials)
}
