//! FCM's error replies.

use serde_json::{Value, json};

use crate::Reply;

const FCM_ERROR: &str = "type.googleapis.com/google.firebase.fcm.v1.FcmError";

impl Reply {
    /// An error in Google's format, with FCM's own code among the details if one is given.
    pub fn fcm_error(status: u16, fcm_code: Option<&str>, message: &str) -> Self {
        let detail = |code| json!({"@type": FCM_ERROR, "errorCode": code});
        Self::google_error(status, message, fcm_code.map(detail).into_iter().collect())
    }

    pub fn google_error(status: u16, message: &str, details: Vec<Value>) -> Self {
        let name = match status {
            400 => "INVALID_ARGUMENT",
            401 => "UNAUTHENTICATED",
            403 => "PERMISSION_DENIED",
            404 => "NOT_FOUND",
            429 => "RESOURCE_EXHAUSTED",
            500 => "INTERNAL",
            502 | 503 => "UNAVAILABLE",
            _ => "UNKNOWN",
        };
        let mut error = json!({"code": status, "message": message, "status": name});
        if !details.is_empty() {
            error["details"] = details.into();
        }
        Self::json(status, &json!({"error": error}))
    }

    /// 404: the token is dead.
    pub fn unregistered() -> Self {
        Self::fcm_error(404, Some("UNREGISTERED"), "The token is no longer registered.")
    }

    /// 403: another project's token, or a key for the wrong project.
    pub fn sender_id_mismatch() -> Self {
        Self::fcm_error(403, Some("SENDER_ID_MISMATCH"), "The token belongs to another sender.")
    }

    /// 400: a bad token or a bad payload.
    pub fn invalid_argument() -> Self {
        Self::fcm_error(400, Some("INVALID_ARGUMENT"), "The request has an invalid argument.")
    }

    /// 400 that names the field at fault, such as `message.token`.
    pub fn invalid_field(field: &str) -> Self {
        let code = json!({"@type": FCM_ERROR, "errorCode": "INVALID_ARGUMENT"});
        let violation = json!({"field": field, "description": "The value is not valid."});
        let fields = json!({"@type": "type.googleapis.com/google.rpc.BadRequest", "fieldViolations": [violation]});
        Self::google_error(400, "The request has an invalid argument.", vec![code, fields])
    }

    /// 401: the APNs or web push credentials are bad.
    pub fn third_party_auth_error() -> Self {
        Self::fcm_error(401, Some("THIRD_PARTY_AUTH_ERROR"), "APNs or web push refused the credentials.")
    }

    /// 401 without an FCM code: the access token has expired.
    pub fn unauthenticated() -> Self {
        Self::fcm_error(401, None, "The access token is missing, unknown or expired.")
    }

    /// 403 without an FCM code: IAM, a disabled API, or the wrong project.
    pub fn permission_denied() -> Self {
        Self::fcm_error(403, None, "Permission 'cloudmessaging.messages.create' is denied.")
    }

    /// 404 without an FCM code: the wrong project or URL.
    pub fn not_found() -> Self {
        Self::fcm_error(404, None, "The resource was not found.")
    }

    /// 429 without an FCM code: the project's quota.
    pub fn project_quota_exceeded() -> Self {
        let detail = json!({
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": "RATE_LIMIT_EXCEEDED",
            "domain": "googleapis.com",
        });
        Self::google_error(429, "The project's quota is used up.", vec![detail])
    }

    /// 429 with QUOTA_EXCEEDED: a device's rate.
    pub fn quota_exceeded() -> Self {
        Self::fcm_error(429, Some("QUOTA_EXCEEDED"), "The device's message rate is exceeded.")
    }

    /// 500.
    pub fn internal() -> Self {
        Self::fcm_error(500, Some("INTERNAL"), "An internal error occurred.")
    }

    /// 503.
    pub fn unavailable() -> Self {
        Self::fcm_error(503, Some("UNAVAILABLE"), "The service is unavailable.")
    }

    /// The token endpoint's 400, as for a revoked key or a skewed clock.
    pub fn invalid_grant(description: &str) -> Self {
        Self::json(400, &json!({"error": "invalid_grant", "error_description": description}))
    }
}
