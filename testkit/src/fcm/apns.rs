//! The fields of `apns`, and the rules of Apple's that FCM passes on as errors.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::message::is_digits;

#[rustfmt::skip]
const PUSH_TYPES: [&str; 11] = [
    "alert", "background", "complication", "controls", "fileprovider", "liveactivity", "location", "mdm", "pushtotalk",
    "voip", "widgets",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Apns {
    headers: BTreeMap<String, String>,
    payload: Payload,
    #[serde(alias = "fcmOptions")]
    fcm_options: Options,
    #[serde(alias = "liveActivityToken")]
    live_activity_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    #[serde(alias = "analyticsLabel")]
    analytics_label: String,
    image: String,
}

/// It and `aps` may have any other keys.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Payload {
    aps: Aps,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Aps {
    alert: Option<Value>,
    sound: Option<Value>,
    badge: Option<u32>,
    content_available: u8,
    mutable_content: u8,
}

impl Apns {
    pub fn check(&self, has_notification: bool) -> Result<()> {
        let Aps { alert, sound, badge, .. } = &self.payload.aps;
        let is_visible = has_notification || alert.is_some() || sound.is_some() || badge.is_some();
        let push_type = self.headers.get("apns-push-type").map(String::as_str);
        let may_be_urgent = match push_type {
            None | Some("alert") => is_visible,
            Some(other) => other != "background",
        };
        for (name, value) in &self.headers {
            let legal = match name.to_ascii_lowercase().as_str() {
                "apns-expiration" => is_digits(value) && value.parse::<u32>().is_ok(),
                "apns-priority" => matches!(value.as_str(), "1" | "5") || (value == "10" && may_be_urgent),
                "apns-push-type" => PUSH_TYPES.contains(&value.as_str()),
                "apns-collapse-id" => value.len() <= 64,
                _ => true,
            };
            ensure!(legal, "the header {name} cannot be {value:?} in this message");
        }
        Ok(())
    }
}
