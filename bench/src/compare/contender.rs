//! The senders that are compared, and the reply times that each meets.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use crate::{peer::Settings, stage::Setup};

pub(super) const QUICK_REPLY_MS: u64 = Setup::OwnTableToWebhook.reply_ms();
pub(super) const FCM_REPLY_MS: u64 = Setup::Rental.reply_ms();
pub(super) const SLOW_REPLY_MS: u64 = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Contender {
    DebeziumDefaults,
    Debezium,
    Relay,
    RelayHold,
}

impl Contender {
    pub fn setup(self) -> Setup {
        if self == Self::RelayHold { Setup::RentalWithHold } else { Setup::Rental }
    }

    pub fn peer_settings(self) -> Option<Settings> {
        match self {
            Self::DebeziumDefaults => Some(Settings::Default),
            Self::Debezium => Some(Settings::Tuned),
            Self::Relay | Self::RelayHold => None,
        }
    }

    /// The slowest comes last, so that its many connections are in no other trial's peak memory.
    pub fn reply_ms(self) -> &'static [u64] {
        match self {
            Self::DebeziumDefaults => &[FCM_REPLY_MS],
            Self::Debezium => &[QUICK_REPLY_MS, FCM_REPLY_MS, SLOW_REPLY_MS],
            Self::Relay => &[FCM_REPLY_MS, SLOW_REPLY_MS],
            Self::RelayHold => &[QUICK_REPLY_MS, SLOW_REPLY_MS],
        }
    }
}

/// A contender at one reply time: one line of the results.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Trial {
    pub reply_ms: u64,
    pub contender: Contender,
}

impl fmt::Display for Trial {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let sender = match self.contender {
            Contender::DebeziumDefaults => "Debezium, defaults",
            Contender::Debezium => "Debezium, tuned",
            Contender::Relay => "relay, no hold",
            Contender::RelayHold => "relay, hold",
        };
        write!(formatter, "{sender}, {} ms replies", self.reply_ms)
    }
}
