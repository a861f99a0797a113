//! Numbers and times as people read them.

use std::time::Duration;

/// As in `1,194`.
pub fn count(value: u64) -> String {
    indicatif::HumanCount(value).to_string()
}

pub fn rows(count: u64) -> String {
    format!("{count} {}", if count == 1 { "row" } else { "rows" })
}

/// In its two largest units, as in `3h 20m`.
pub fn span(duration: Duration) -> String {
    let text = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
