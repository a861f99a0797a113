//! What Android, APNs and web push need to be told of every message: its priority, its TTL, and on iOS its type.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use crate::{config::Priority, message::Content, row::Time};

#[derive(Serialize)]
pub struct Defaults {
    #[serde(flatten)]
    android: Android,
    webpush: WebPush,
    apns: Apns,
}

/// FCM refuses a message that has both.
#[derive(Serialize)]
enum Android {
    #[serde(rename = "android")]
    V1 { priority: &'static str, ttl: String },
    #[serde(rename = "android_v2")]
    V2 { ttl: String },
}

#[derive(Serialize)]
struct WebPush {
    headers: WebPushHeaders,
}

#[derive(Serialize)]
struct WebPushHeaders {
    #[serde(rename = "TTL")]
    ttl: String,
    #[serde(rename = "Urgency")]
    urgency: &'static str,
}

#[derive(Serialize)]
struct Apns {
    headers: ApnsHeaders,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<ApnsPayload>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct ApnsHeaders {
    apns_push_type: &'static str,
    apns_priority: &'static str,
    apns_expiration: String,
}

#[derive(Serialize)]
struct ApnsPayload {
    aps: Aps,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
enum Aps {
    /// Without it, iOS wakes no app for a message that shows nothing.
    ContentAvailable(u8),
    /// Without it, iOS shows no image.
    MutableContent(u8),
}

impl Defaults {
    pub fn new(content: &Content<'_>, priority: Priority, ttl: Duration, now: Time) -> Self {
        let (android_priority, urgency, apns_priority) = match priority {
            Priority::High => ("HIGH", "high", "10"),
            Priority::Normal => ("NORMAL", "normal", "5"),
        };
        let seconds = ttl.as_secs().to_string();
        let android = match content.platforms.contains_key("android_v2") {
            true => Android::V2 { ttl: format!("{seconds}s") },
            false => Android::V1 { priority: android_priority, ttl: format!("{seconds}s") },
        };
        let webpush = WebPush { headers: WebPushHeaders { ttl: seconds, urgency } };
        Self { android, webpush, apns: Apns::new(content, apns_priority, now + ttl) }
    }
}

impl Apns {
    fn new(content: &Content<'_>, priority: &'static str, expiry: Time) -> Self {
        let own = |path: &str| content.platforms.get("apns")?.pointer(path).filter(|value| *value != "");
        let has = |field: &str| content.notification.iter().any(|(name, text)| name == field && !text.is_empty());
        let is_visible = has("title")
            || has("body")
            || ["/payload/aps/alert", "/payload/aps/badge", "/payload/aps/sound"]
                .iter()
                .any(|path| own(path).is_some());
        let push_type = own("/headers/apns-push-type").and_then(Value::as_str);

        // APNs refuses a background push of priority 10.
        let (apns_push_type, apns_priority, aps) = if push_type.map_or(!is_visible, |own| own == "background") {
            ("background", "5", Some(Aps::ContentAvailable(1)))
        } else {
            let has_image = has("image") || own("/fcm_options/image").is_some();
            ("alert", priority, has_image.then_some(Aps::MutableContent(1)))
        };
        let headers = ApnsHeaders { apns_push_type, apns_priority, apns_expiration: expiry.timestamp().to_string() };
        Self { headers, payload: aps.map(|aps| ApnsPayload { aps }) }
    }
}
