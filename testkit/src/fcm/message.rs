//! The shape and the limits of a `messages:send` body.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::android::Android;
use super::apns::Apns;

const MAX_PAYLOAD_BYTES: usize = 4096;
const MAX_TOPIC_PAYLOAD_BYTES: usize = 2048;
pub(super) const MAX_TTL_SECONDS: u64 = 28 * 24 * 3600;

type Strings = BTreeMap<String, String>;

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
    android: Option<Android>,
    #[serde(alias = "androidV2")]
    android_v2: Option<Android>,
    webpush: Webpush,
    apns: Apns,
    #[serde(alias = "fcmOptions")]
    fcm_options: FcmOptions,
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
pub(super) struct FcmOptions {
    #[serde(alias = "analyticsLabel")]
    analytics_label: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Webpush {
    headers: Strings,
    data: Strings,
    /// FCM passes it to the browser as it is.
    notification: BTreeMap<String, IgnoredAny>,
    #[serde(alias = "fcmOptions")]
    fcm_options: WebpushOptions,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WebpushOptions {
    #[serde(alias = "analyticsLabel")]
    analytics_label: String,
    link: Option<String>,
}

impl SendBody {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let body: Self = serde_json::from_slice(body)?;
        let message = &body.message;
        message.check_target()?;
        message.check_payload()?;
        message.check_android()?;
        message.check_webpush()?;
        message.apns.check(!message.notification.title.is_empty() || !message.notification.body.is_empty())?;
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
        let is_to_device = self.token.is_some() || self.fid.is_some();
        let most = if is_to_device { MAX_PAYLOAD_BYTES } else { MAX_TOPIC_PAYLOAD_BYTES };
        let android = self.android.iter().chain(&self.android_v2).map(|android| &android.data);
        for data in android.chain([&self.data, &self.webpush.data]) {
            let mut size = title.len() + body.len() + image.len();
            for (key, value) in data {
                let reserved = matches!(key.as_str(), "from" | "message_type")
                    || key.starts_with("google")
                    || key.starts_with("gcm");
                ensure!(!reserved, "the data key {key:?} is reserved");
                size += key.len() + value.len();
            }
            ensure!(size <= most, "the message is too big: {size} bytes");
        }
        Ok(())
    }

    fn check_android(&self) -> Result<()> {
        match (&self.android, &self.android_v2) {
            (Some(_), Some(_)) => bail!("a message cannot have both android and android_v2"),
            (Some(android), None) => android.check(false),
            (None, Some(android)) => android.check(true),
            (None, None) => Ok(()),
        }
    }

    fn check_webpush(&self) -> Result<()> {
        for (name, value) in &self.webpush.headers {
            let legal = match name.to_ascii_lowercase().as_str() {
                "ttl" => is_digits(value) && value.parse().is_ok_and(|seconds: u64| seconds <= MAX_TTL_SECONDS),
                "urgency" => matches!(value.as_str(), "very-low" | "low" | "normal" | "high"),
                _ => true,
            };
            ensure!(legal, "the header {name} cannot be {value:?}");
        }
        let link = self.webpush.fcm_options.link.as_ref();
        ensure!(link.is_none_or(|link| link.starts_with("https://")), "webpush.fcm_options.link must be HTTPS");
        Ok(())
    }
}

pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
