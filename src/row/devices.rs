//! Which of a recipient's devices have accepted a row's message. The list ends `last_error`, so it needs no column.

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

pub const MOST_DEVICES: usize = 50;
/// Starts the list, which a `]` ends.
pub const ACCEPTED_MARK: &str = "[accepted by ";
const FINGERPRINT_LENGTH: usize = 8;
/// The longest code with its slow lane mark, and the list's brackets.
const ROOM_FOR_THE_REST: usize = 50;

/// A fingerprint of each device's token, from which the token cannot be learnt.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AcceptedDevices(Vec<String>);

impl AcceptedDevices {
    /// How many devices a row may have, if its `last_error` holds so many characters.
    pub fn capacity(last_error_length: usize) -> usize {
        (last_error_length.saturating_sub(ROOM_FOR_THE_REST) / FINGERPRINT_LENGTH).clamp(1, MOST_DEVICES)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, token: &str) -> bool {
        !self.is_empty() && self.0.contains(&fingerprint(token))
    }

    /// Forgets the devices that are no longer among the `current` ones, unless no other has accepted.
    pub fn updated<'a>(&self, current: impl Iterator<Item = &'a str>, newly_accepted: &[&str]) -> Self {
        let accepted = current.filter(|token| newly_accepted.contains(token) || self.contains(token));
        let mut fingerprints: Vec<_> = accepted.map(fingerprint).collect();
        fingerprints.sort_unstable();
        fingerprints.dedup();
        if fingerprints.is_empty() { self.clone() } else { Self(fingerprints) }
    }

    /// Takes the list off the end of a stored `last_error`.
    pub fn take_from(last_error: &mut String) -> Self {
        let parts = last_error.strip_suffix(']').and_then(|text| text.rsplit_once(ACCEPTED_MARK));
        let Some((text, list)) = parts else { return Self::default() };
        let fingerprints = list.as_bytes().chunks(FINGERPRINT_LENGTH);
        let devices = Self(fingerprints.map(|part| String::from_utf8_lossy(part).into_owned()).collect());
        last_error.truncate(text.trim_end().len());
        devices
    }

    /// What to store in a `last_error` of `length` characters. The text is cut, never the list.
    pub fn append_to(&self, text: Option<&str>, length: usize) -> Option<String> {
        // The text may quote a receiver, who may quote the row.
        let text = text.map(|text| text.replace(ACCEPTED_MARK, "(accepted by "));
        let cut = |text: String, length| text.chars().take(length).collect::<String>();
        if self.is_empty() {
            return text.map(|text| cut(text, length));
        }
        let list = format!("{ACCEPTED_MARK}{}]", self.0.concat());
        let room = length.saturating_sub(list.len() + 1);
        Some(text.map_or_else(String::new, |text| cut(text, room) + " ") + &list)
    }
}

fn fingerprint(token: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(&digest(&SHA256, token.as_bytes()).as_ref()[..FINGERPRINT_LENGTH * 3 / 4])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::{Cause, SLOW_LANE_MARK};

    fn accepted_by(tokens: &[&str]) -> AcceptedDevices {
        AcceptedDevices::default().updated(tokens.iter().copied(), tokens)
    }

    /// Rows wait with it across an upgrade. The value is from Python's `hashlib`.
    #[test]
    fn the_format_is_stable() {
        let stored = accepted_by(&["phone"]).append_to(Some("TIMEOUT: no reply"), 500);
        assert_eq!(stored.unwrap(), "TIMEOUT: no reply [accepted by RVadpX9L]");
    }

    #[test]
    fn a_full_list_leaves_room_for_every_code() {
        for (length, cause) in (58..600).flat_map(|length| Cause::ALL.iter().map(move |cause| (length, cause))) {
            let tokens: Vec<_> = (0..AcceptedDevices::capacity(length)).map(|n| n.to_string()).collect();
            let devices = accepted_by(&tokens.iter().map(String::as_str).collect::<Vec<_>>());
            let code = format!("{cause}{SLOW_LANE_MARK}:");

            let mut stored = devices.append_to(Some(&format!("{code} {}", "가".repeat(600))), length).unwrap();

            assert_eq!(stored.chars().count(), length);
            assert_eq!(AcceptedDevices::take_from(&mut stored), devices);
            assert!(stored.starts_with(&code), "{stored}");
        }
    }

    #[test]
    fn a_text_that_looks_like_a_list_is_none() {
        let forged = accepted_by(&["phone"]).append_to(Some("INVALID_ARGUMENT: bad value"), 500).unwrap();
        let mut stored = AcceptedDevices::default().append_to(Some(&forged), 500).unwrap();
        assert!(AcceptedDevices::take_from(&mut stored).is_empty());
    }

    #[test]
    fn a_device_that_is_gone_still_counts_until_another_accepts() {
        let before = accepted_by(&["old phone"]);
        assert_eq!(before.updated(["laptop"].into_iter(), &[]), before);
        assert_eq!(before.updated(["laptop", "tablet"].into_iter(), &["laptop"]), accepted_by(&["laptop"]));
    }
}
