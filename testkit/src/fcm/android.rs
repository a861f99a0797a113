//! The fields of `android` and `android_v2`, from FCM's discovery document (revision 20261023).

#![expect(dead_code, reason = "parsing a field is its check")]

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::message::{FcmOptions, MAX_TTL_SECONDS, is_digits};

/// Has the fields of both versions. [`check`](Self::check) tells them apart.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Android {
    priority: Option<Priority>,
    ttl: Option<Seconds>,
    pub data: BTreeMap<String, String>,
    #[serde(deserialize_with = "in_either_spelling")]
    notification: Option<Box<Notification>>,
    #[serde(alias = "remoteNotification", deserialize_with = "in_either_spelling")]
    remote_notification: Option<Box<RemoteNotification>>,
    #[serde(alias = "backgroundSync")]
    background_sync: Option<BackgroundSync>,
    #[serde(alias = "collapseKey")]
    collapse_key: String,
    #[serde(alias = "restrictedPackageName")]
    restricted_package_name: String,
    #[serde(alias = "directBootOk")]
    direct_boot_ok: bool,
    #[serde(alias = "bandwidthConstrainedOk")]
    bandwidth_constrained_ok: bool,
    #[serde(alias = "restrictedSatelliteOk")]
    restricted_satellite_ok: bool,
    #[serde(alias = "fcmOptions")]
    fcm_options: FcmOptions,
}

impl Android {
    pub fn check(&self, is_v2: bool) -> Result<()> {
        ensure!(self.ttl.as_ref().is_none_or(|ttl| ttl.0 <= MAX_TTL_SECONDS), "android.ttl is too long");
        let remote = self.remote_notification.as_ref();
        if is_v2 {
            let has_proxy = remote.map(|remote| &remote.notification).is_some_and(|notification| {
                notification.proxy.is_some() || notification.bypass_proxy_notification.is_some()
            });
            ensure!(
                self.priority.is_none() && self.notification.is_none() && !has_proxy,
                "a field of android in android_v2"
            );
        } else {
            let has_id = self.notification.as_ref().is_some_and(|notification| notification.id.is_some());
            ensure!(remote.is_none() && self.background_sync.is_none() && !has_id, "a field of android_v2 in android");
        }
        Ok(())
    }
}

/// Google's own clients send it in lower case.
#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Priority {
    #[serde(alias = "normal")]
    Normal,
    #[serde(alias = "high")]
    High,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BackgroundSync {}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RemoteNotification {
    notification: Notification,
    mutable_content: bool,
    use_as_v1_data_message: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Notification {
    id: Option<i32>,
    title: String,
    title_loc_key: String,
    title_loc_args: Vec<String>,
    body: String,
    body_loc_key: String,
    body_loc_args: Vec<String>,
    icon: String,
    image: String,
    color: String,
    sound: String,
    tag: String,
    ticker: String,
    channel_id: String,
    click_action: String,
    event_time: Option<chrono::DateTime<chrono::FixedOffset>>,
    notification_count: i32,
    sticky: bool,
    local_only: bool,
    default_sound: bool,
    default_vibrate_timings: bool,
    default_light_settings: bool,
    vibrate_timings: Vec<Seconds>,
    light_settings: Option<LightSettings>,
    visibility: Option<Visibility>,
    notification_priority: Option<NotificationPriority>,
    proxy: Option<Proxy>,
    bypass_proxy_notification: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LightSettings {
    color: Color,
    light_on_duration: Seconds,
    light_off_duration: Seconds,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Color {
    red: f32,
    green: f32,
    blue: f32,
    alpha: f32,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Visibility {
    #[serde(rename = "VISIBILITY_UNSPECIFIED")]
    Unspecified,
    Private,
    Public,
    Secret,
}

#[derive(Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[expect(clippy::enum_variant_names, reason = "they are FCM's names")]
enum NotificationPriority {
    PriorityUnspecified,
    PriorityMin,
    PriorityLow,
    PriorityDefault,
    PriorityHigh,
    PriorityMax,
}

#[derive(Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum Proxy {
    #[serde(rename = "PROXY_UNSPECIFIED")]
    Unspecified,
    Allow,
    Deny,
    IfPriorityLowered,
}

/// The whole seconds of a duration such as "3.5s".
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Seconds(u64);

impl TryFrom<String> for Seconds {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let number = text.strip_suffix('s').unwrap_or_default();
        let (seconds, fraction) = number.split_once('.').unwrap_or((number, "0"));
        ensure!(is_digits(seconds) && is_digits(fraction) && fraction.len() <= 9, "{text:?} is no duration");
        Ok(Self(seconds.parse()?))
    }
}

fn in_either_spelling<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    serde_json::from_value(in_snake_case(Value::deserialize(deserializer)?)).map_err(D::Error::custom)
}

fn in_snake_case(value: Value) -> Value {
    let Value::Object(members) = value else { return value };
    let letter = |c: char| if c.is_ascii_uppercase() { format!("_{}", c.to_ascii_lowercase()) } else { c.to_string() };
    members
        .into_iter()
        .map(|(name, value)| (name.chars().map(letter).collect::<String>(), in_snake_case(value)))
        .collect()
}
