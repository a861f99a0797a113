//! Sorts MySQL's errors by what the relay can do about them.

use mysql_async::{DriverError, IoError};

use super::connection::tls;
use crate::problem::{Problem, problem};

const LEAVE_THE_REPLICA: &str = "database.url must lead to the primary, \
    or, if the outbox's rows are written on this server, set database.allow_replica = true";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The server is away, or too busy. Waiting helps.
    #[error("MySQL is unavailable: {0}")]
    Unavailable(String),
    /// Another session has held a lock for too long. Waiting helps.
    #[error("MySQL is unavailable: {0}")]
    Locked(String),
    /// Waiting helps once the address has moved to the new primary.
    #[error("MySQL is read-only; database.url must lead to the primary")]
    ReadOnly,
    /// Waiting helps once it has been promoted, or the address has moved.
    #[error("MySQL is a running replica of {primary}; {LEAVE_THE_REPLICA}")]
    Replica { primary: String },
    /// The server is well, but the binlog stream has to be opened again.
    #[error("{0}")]
    StreamEnded(&'static str),
    #[error("TLS to MySQL failed: {problem}; {fix}")]
    Tls { problem: String, fix: &'static str },
    /// The relay cannot log in to this account, whatever the password.
    #[error("cannot log in: {problem}; {fix}")]
    Login { problem: String, fix: String },
    /// The server understood the statement or the login, and said no.
    #[error("MySQL error {code}: {message}")]
    Refused { code: u16, message: String },
    /// A refusal, with what the relay was doing.
    #[error("{what}: {refusal}; {fix}")]
    Explained { what: String, refusal: Box<Error>, fix: String },
    /// The configuration and the server do not fit together. The text has a line for each problem.
    #[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
    Misconfigured(Vec<Problem>),
}

impl Error {
    pub fn is_temporary(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_) | Self::Locked(_) | Self::ReadOnly | Self::Replica { .. } | Self::StreamEnded(_)
        )
    }

    /// The server's text may quote a row's values.
    pub fn without_data(self) -> Self {
        match self {
            Self::Refused { code, .. } => {
                Self::Refused { code, message: "the statement fails on this row's values".into() }
            }
            other => other,
        }
    }

    /// If the server refused, adds what failed and how to fix it.
    pub(super) fn explain(self, what: impl Into<String>, fix: impl Into<String>) -> Self {
        match self {
            Self::Refused { .. } => Self::Explained { what: what.into(), refusal: self.into(), fix: fix.into() },
            other => other,
        }
    }

    /// The server's own code and text, if it refused.
    pub fn refusal(&self) -> Option<(u16, &str)> {
        match self {
            Self::Refused { code, message } => Some((*code, message)),
            Self::Explained { refusal, .. } => refusal.refusal(),
            _ => None,
        }
    }

    /// Empty if the error knows no fix.
    pub fn problems(&self) -> Vec<Problem> {
        match self {
            Self::Misconfigured(problems) => problems.clone(),
            Self::Explained { what, refusal, fix } => vec![problem!("{what}: {refusal}"; "{fix}")],
            Self::Tls { problem, fix } => vec![problem!("TLS to MySQL failed: {problem}"; "{fix}")],
            Self::Login { problem, fix } => vec![problem!("cannot log in: {problem}"; "{fix}")],
            Self::Replica { primary } => {
                vec![problem!("MySQL is a running replica of {primary}"; "{LEAVE_THE_REPLICA}")]
            }
            _ => Vec::new(),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Misconfigured(vec![problem])
    }
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        use mysql_async::Error::{Driver, Io, Server};
        match error {
            Server(error) => match error.code {
                // Under read_only, in a read-only transaction, under innodb_read_only, in a read-only schema.
                1290 | 1792 | 1836 | 1874 | 3989 => Self::ReadOnly,
                // Out of connections, shutting down, network trouble, a deadlock, killed, idle too long.
                1040 | 1053 | 1152 | 1156..=1161 | 1203 | 1213 | 1226 | 1317 | 1927 | 3169 | 4031 => {
                    Self::Unavailable(error.message)
                }
                1205 => Self::Locked(error.message),
                // Out of memory, threads or undo slots, or offline.
                1037 | 1041 | 1135 | 1637 | 3032 | 3168 => Self::Unavailable(error.message),
                // A cluster's node that is not ready, rolls back, or cannot catch up with its group.
                1047 | 1180 | 3100 | 3101 | 3796..=3798 => Self::Unavailable(error.message),
                // A proxy with no server.
                2002 | 2003 | 2013 | 9001 | 9002 | 9501 => Self::Unavailable(error.message),
                code => Self::Refused { code, message: error.message },
            },
            Driver(DriverError::NoClientSslFlagFromServer) => Self::Tls {
                problem: "database.url asks for it, but the server has none".into(),
                fix: "turn it on there, or change ssl-mode",
            },
            Io(error) => tls::failure(&error).unwrap_or_else(|| match error {
                IoError::Io(error) => Self::Unavailable(error.to_string()),
                other => Self::Unavailable(other.to_string()),
            }),
            other => Self::Unavailable(other.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_code(code: u16) -> Error {
        mysql_async::Error::Server(mysql_async::ServerError { code, message: "no".into(), state: "HY000".into() })
            .into()
    }

    #[test]
    fn shortages_clusters_and_proxies_are_waited_for() {
        for code in [1037, 1041, 1637, 3168, 3796, 3797, 3798, 9501] {
            assert!(matches!(from_code(code), Error::Unavailable(_)), "{code}");
        }
        for code in [1874, 3989] {
            assert!(matches!(from_code(code), Error::ReadOnly), "{code}");
        }
        assert!(!from_code(1142).is_temporary());
    }
}
