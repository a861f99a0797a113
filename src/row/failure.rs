//! Why an attempt did not deliver, and whose fault that is.

use std::{fmt, time::Duration};

/// Starts the receiver's own words, which end a `last_error`.
const REASON_MARK: &str = "; it said: ";
const LONGEST_REASON: usize = 300;

macro_rules! causes {
    ($(#[doc = $meaning:literal] $name:ident = $code:literal,)*) => {
        /// The stable code that starts `last_error` and labels `failures_total`.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Cause { $(#[doc = $meaning] $name,)* }

        impl Cause {
            pub const ALL: &[Cause] = &[$(Cause::$name,)*];

            pub fn code(self) -> &'static str {
                match self { $(Cause::$name => $code,)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Cause::$name => $meaning.trim_start(),)* }
            }
        }
    };
}

causes! {
    /// FCM says that the token is dead.
    Unregistered = "UNREGISTERED",
    /// The token belongs to another Firebase project than the key.
    SenderIdMismatch = "SENDER_ID_MISMATCH",
    /// FCM refused the token or the message as malformed.
    InvalidArgument = "INVALID_ARGUMENT",
    /// The project's APNs or web push credentials failed.
    ThirdPartyAuth = "THIRD_PARTY_AUTH_ERROR",
    /// One device's message rate is used up.
    QuotaExceeded = "QUOTA_EXCEEDED",
    /// The destination asks every sender to slow down.
    RateLimited = "RATE_LIMITED",
    /// The destination answered 500.
    Internal = "INTERNAL",
    /// The destination says that it cannot take messages now.
    Unavailable = "UNAVAILABLE",
    /// No reply came within dispatch.timeout.
    Timeout = "TIMEOUT",
    /// The connection failed.
    Transport = "TRANSPORT",
    /// The destination or its token service refused the relay's credentials.
    Credentials = "CREDENTIALS",
    /// The URL or the project does not exist, or redirects.
    WrongUrl = "WRONG_URL",
    /// The destination refused the message.
    Rejected = "REJECTED",
    /// The recipient's token is NULL or empty.
    NoToken = "NO_TOKEN",
    /// The recipient registered a new token while the old one was being tried.
    TokenChanged = "TOKEN_CHANGED",
    /// The row's values do not make a message, or make one that is too large.
    BadMessage = "BAD_MESSAGE",
    /// The load query returned nothing for the row.
    NotLoaded = "NOT_LOADED",
    /// The load query failed.
    LoadFailed = "LOAD_FAILED",
    /// The row's kind has no template.
    NoTemplate = "NO_TEMPLATE",
    /// The row names a destination that is not configured.
    NoDestination = "NO_DESTINATION",
    /// The topic or the exchange does not exist, or the relay may not write to it.
    NoTopic = "NO_TOPIC",
    /// No queue is bound to the row's routing key.
    Unroutable = "UNROUTABLE",
    /// A new row's created_at is off by a whole zone offset.
    ZoneMismatch = "ZONE_MISMATCH",
    /// The row waits for an earlier row with its ordering key.
    Blocked = "BLOCKED",
    /// The row was claimed, but its send could not start.
    NotStarted = "NOT_STARTED",
    /// The TTL ended.
    Expired = "EXPIRED",
    /// An operator ended the row.
    Cancelled = "CANCELLED",
    /// An operator gave the row a new start.
    Replayed = "REPLAYED",
}

impl Cause {
    /// The cause that a stored `last_error` starts with, if the relay wrote it.
    pub fn of(last_error: &str) -> Option<Self> {
        let code = last_error.split([':', ' ']).next()?;
        Self::ALL.iter().copied().find(|cause| cause.code() == code)
    }

    /// Such a row is handed back, again and again, until someone changes the set-up.
    pub fn needs_configuration(self) -> bool {
        matches!(self, Self::NoTemplate | Self::NoDestination | Self::NoTopic | Self::Unroutable | Self::LoadFailed)
    }

    pub fn because(self, fault: Fault, detail: impl Into<String>) -> Failure {
        Failure { fault, cause: self, detail: detail.into(), reason: None, retry_after: None }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.code())
    }
}

/// Whose fault a failure is, which decides what becomes of the row.
///
/// A destination says only what the reply itself proves. For the last four the failure policy decides, and a row
/// spends no retry on one that is still left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The row's, and another try may work. It spends a retry.
    Row,
    /// The row can never be delivered.
    Permanent,
    /// The token can never be delivered to, and is to be cleared.
    DeadToken,
    /// The row had no part in it. A Retry-After holds for every row.
    Destination,
    /// The row waits for someone to fix the configuration.
    Configuration,
    /// The row can go again at once.
    Nobody,
    /// The row's or the destination's: only other rows' results can tell.
    Unknown,
    /// As `Unknown`, or else too many requests at once caused it.
    Overload,
    /// As `Unknown`, and if it is the row's then its token is dead.
    SuspectToken,
    /// The token is refused as foreign or malformed, and too few others were accepted to trust the set-up.
    SuspectKey,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause}: {detail}")]
pub struct Failure {
    pub fault: Fault,
    pub cause: Cause,
    /// For people. It never holds a token, a secret or message text.
    pub detail: String,
    /// The start of the receiver's own words. They may quote the message, so they are stored and never logged.
    reason: Option<Box<str>>,
    pub retry_after: Option<Duration>,
}

/// A stored `last_error` as it may be logged.
pub fn without_reason(last_error: &str) -> &str {
    last_error.split_once(REASON_MARK).map_or(last_error, |(start, _)| start)
}

impl Failure {
    /// Keeps the start of `text`, on one line.
    pub fn with_reason(self, text: &str) -> Self {
        let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        let line: String = words.flat_map(|word| word.chars().chain([' '])).take(LONGEST_REASON).collect();
        Self { reason: (!line.is_empty()).then(|| line.trim_end().into()), ..self }
    }

    /// What follows the code in `last_error`.
    pub fn stored_detail(&self) -> String {
        match &self.reason {
            Some(reason) => format!("{}{REASON_MARK}{reason}", self.detail),
            None => self.detail.clone(),
        }
    }

    pub fn retry_after(self, retry_after: Option<Duration>) -> Self {
        Self { retry_after, ..self }
    }

    pub fn blame(self, fault: Fault) -> Self {
        Self { fault, ..self }
    }

    /// Of the failures of one row's devices, takes out the one that gives up least: no retry is spent while a device
    /// has had no fair try, and the row does not end while one may still accept it. It gets the longest Retry-After.
    pub fn take_deciding(failures: &mut Vec<Self>) -> Option<Self> {
        let retry_after = failures.iter().filter_map(|failure| failure.retry_after).max();
        let place = (0..failures.len()).max_by_key(|place| match failures[*place].fault {
            Fault::Permanent | Fault::DeadToken => 0,
            Fault::Row => 1,
            Fault::Nobody => 2,
            _ => 3,
        })?;
        Some(failures.swap_remove(place).retry_after(retry_after))
    }
}
