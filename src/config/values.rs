//! The value types of the configuration, each with an error that says how to write it.

use std::{collections::BTreeMap, fmt, ops::Deref, time::Duration};

use chrono_tz::Tz;
use secrecy::SecretString;
use serde::{Deserialize, Deserializer, de::Error};

/// Keeps every sum of a time and a span far from overflow.
const LONGEST_SPAN: Duration = Duration::from_secs(10 * 366 * 86_400);

/// A duration written as `"1m30s"`, or as a bare 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(Duration);

impl Span {
    pub const fn seconds<const N: u64>() -> Self {
        Self(Duration::from_secs(N))
    }
}

impl Deref for Span {
    type Target = Duration;

    fn deref(&self) -> &Duration {
        &self.0
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl std::str::FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // humantime reads "5M" as five months, which nobody who writes it here means.
        let months = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
        match humantime::parse_duration(text.trim()) {
            Ok(duration) if duration > LONGEST_SPAN => Err(format!("{text:?} is too long; the limit is 10 years")),
            Ok(duration) if !months => Ok(Self(duration)),
            _ => Err(format!(r#"{text:?} is not a duration; write it as "500ms", "30s", "5m", "24h" or "7d""#)),
        }
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(D::Error::custom)
    }
}

/// A cron expression.
#[derive(Debug, Clone)]
pub struct Schedule(pub croner::Cron);

impl<'de> Deserialize<'de> for Schedule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map(Self).map_err(|error| {
            D::Error::custom(format!(r#"{text:?} is not a cron expression ({error}); "0 4 * * *" is 04:00 every day"#))
        })
    }
}

/// A web origin as a browser writes it in the `Origin` header, or `*` for any.
#[derive(Debug, Clone)]
pub struct Origin(String);

impl Origin {
    pub fn allows(&self, header: &[u8]) -> bool {
        self.0 == "*" || self.0.as_bytes() == header
    }
}

impl<'de> Deserialize<'de> for Origin {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        if text == "*" {
            return Ok(Self(text));
        }
        let origin = url::Url::parse(&text).ok().and_then(|url| {
            let host = url.host_str().filter(|host| !host.contains('*'))?;
            let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
            matches!(url.path(), "" | "/").then(|| format!("{}://{host}{port}", url.scheme()))
        });
        origin.map(Self).ok_or_else(|| {
            D::Error::custom(format!(
                r#"{text:?} is not an origin; write a scheme and a whole host with no path, such as "https://app.example.com""#
            ))
        })
    }
}

/// How the application marks a row that has been sent.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum OnSent {
    Delete,
    /// What follows SET in an UPDATE.
    Assign(String),
}

impl From<String> for OnSent {
    fn from(text: String) -> Self {
        let text = text.trim().trim_end_matches(';');
        if text.eq_ignore_ascii_case("delete") { Self::Delete } else { Self::Assign(text.to_owned()) }
    }
}

impl fmt::Display for OnSent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Delete => "delete",
            Self::Assign(assignments) => assignments,
        })
    }
}

pub fn zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tz, D::Error> {
    let text = String::deserialize(deserializer)?;
    text.trim().parse().map_err(|_| {
        D::Error::custom(format!(r#"{text:?} is not a time zone; use an IANA name such as "Asia/Seoul" or "UTC""#))
    })
}

pub fn some_zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Tz>, D::Error> {
    zone(deserializer).map(Some)
}

/// Serde's own error for a string where a list belongs would quote the secret.
pub fn secrets<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<SecretString>, D::Error> {
    Vec::deserialize(deserializer)
        .map_err(|_| D::Error::custom(r#"expected a list of strings, such as ["first", "second"]"#))
}

/// As with [`secrets`], the error quotes no value.
pub fn headers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, SecretString>, D::Error> {
    BTreeMap::deserialize(deserializer)
        .map_err(|_| D::Error::custom(r#"expected names with texts in quotes, such as X-Api-Key = "123""#))
}

/// A client library's settings, as texts. TOML reads `a.b = 1` as a table, and `"a.b" = 1` as one key, which wins.
pub fn properties<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, SecretString>, D::Error> {
    fn flatten(prefix: &str, table: toml::Table, all: &mut BTreeMap<String, SecretString>) -> Option<()> {
        for (name, value) in table {
            let text = match value {
                toml::Value::Table(inner) => {
                    flatten(&format!("{prefix}{name}."), inner, all)?;
                    continue;
                }
                toml::Value::Array(_) => return None,
                toml::Value::String(text) => text,
                other => other.to_string(),
            };
            all.insert(format!("{prefix}{name}"), text.into());
        }
        Some(())
    }
    let mut all = BTreeMap::new();
    let flattened = toml::Table::deserialize(deserializer).ok().and_then(|table| flatten("", table, &mut all));
    flattened.map(|()| all).ok_or_else(|| D::Error::custom(r#"expected settings such as "compression.type" = "zstd""#))
}
