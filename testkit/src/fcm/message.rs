//! The shape and the limits of a `messages:send` body.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

const MAX_PAYLOAD_BYTES: usize = 4096;
const MAX_TTL_SECONDS: u64 = 28 * 24 * 3600;

type Strings = BTreeMap<String, String>;
/// An object whose contents are not checked.
type Object = BTreeMap<String, IgnoredAny>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendBody {
    pub message: Message,
    #[serde(default, alias = "validateOnly")]
    pub validate_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Message {
    pub token: Option<String>,
    pub topic: Option<String>,
    condition: Option<String>,
    fid: Option<String>,
    pub data: Strings,
    notification: Notification,
    android: Android,
    webpush: Webpush,
    apns: Apns,
    #[serde(alias = "fcmOptions")]
    fcm_options: Object,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Notification {
    title: String,
    body: String,
    image: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Android {
    priority: Option<String>,
    ttl: Option<String>,
    data: Strings,
    notification: Object,
    #[serde(alias = "collapseKey")]
    collapse_key: String,
    #[serde(alias = "restrictedPackageName")]
    restricted_package_name: String,
    #[serde(alias = "directBootOk")]
    direct_boot_ok: bool,
    #[serde(alias = "fcmOptions")]
    fcm_options: Object,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Webpush {
    headers: Strings,
    data: Strings,
    notification: Object,
    #[serde(alias = "fcmOptions")]
    fcm_options: Object,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Apns {
    headers: Strings,
    payload: ApnsPayload,
    #[serde(alias = "fcmOptions")]
    fcm_options: Object,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ApnsPayload {
    aps: Object,
}

impl SendBody {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let body: Self = serde_json::from_slice(body)?;
        let message = &body.message;
        message.check_target()?;
        message.check_payload()?;
        message.check_android()?;
        message.check_headers()?;
        Ok(body)
    }
}

impl Message {
    fn check_target(&self) -> Result<()> {
        let targets = [&self.token, &self.topic, &self.condition, &self.fid];
        let count = targets.into_iter().flatten().filter(|target| !target.is_empty()).count();
        ensure!(count == 1, "a message needs exactly one of token, topic, condition and fid");
        if let Some(topic) = &self.topic {
            let legal = |c: char| c.is_ascii_alphanumeric() || "-_.~%".contains(c);
            ensure!(topic.chars().all(legal), "the topic's name is malformed");
        }
        Ok(())
    }

    fn check_payload(&self) -> Result<()> {
        let Notification { title, body, image } = &self.notification;
        for data in [&self.data, &self.android.data, &self.webpush.data] {
            let mut size = title.len() + body.len() + image.len();
            for (key, value) in data {
                let reserved = matches!(key.as_str(), "from" | "message_type")
                    || key.starts_with("google")
                    || key.starts_with("gcm");
                ensure!(!reserved, "the data key {key:?} is reserved");
                size += key.len() + value.len();
            }
            ensure!(size <= MAX_PAYLOAD_BYTES, "the message is too big: {size} bytes");
        }
        Ok(())
    }

    fn check_android(&self) -> Result<()> {
        if let Some(priority) = &self.android.priority {
            let known = matches!(priority.as_str(), "high" | "normal" | "HIGH" | "NORMAL");
            ensure!(known, "android.priority cannot be {priority:?}");
        }
        if let Some(ttl) = &self.android.ttl {
            let number = ttl.strip_suffix('s').unwrap_or_default();
            let (seconds, fraction) = number.split_once('.').unwrap_or((number, "0"));
            let legal = is_ttl(seconds) && is_digits(fraction) && fraction.len() <= 9;
            ensure!(legal, "android.ttl cannot be {ttl:?}");
        }
        Ok(())
    }

    fn check_headers(&self) -> Result<()> {
        let is_visible = !self.notification.title.is_empty()
            || !self.notification.body.is_empty()
            || ["alert", "badge", "sound"].iter().any(|key| self.apns.payload.aps.contains_key(*key));
        for (name, value) in self.webpush.headers.iter().chain(&self.apns.headers) {
            let legal = match name.to_ascii_lowercase().as_str() {
                "ttl" => is_ttl(value),
                "urgency" => matches!(value.as_str(), "very-low" | "low" | "normal" | "high"),
                "apns-expiration" => is_digits(value) && value.parse::<u32>().is_ok(),
                "apns-priority" => matches!(value.as_str(), "1" | "5") || (value == "10" && is_visible),
                _ => true,
            };
            ensure!(legal, "the header {name} cannot be {value:?} in this message");
        }
        Ok(())
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_ttl(seconds: &str) -> bool {
    is_digits(seconds) && seconds.parse().is_ok_and(|seconds: u64| seconds <= MAX_TTL_SECONDS)
}
