//! Sorts MySQL's errors by what the relay can do about them.

use mysql_async::{DriverError, IoError};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The server is away, or too busy. Waiting helps.
    #[error("MySQL is unavailable: {0}")]
    Unavailable(String),
    /// Waiting helps once the address has moved to the new primary.
    #[error("MySQL is read-only; database.url must lead to the primary")]
    ReadOnly,
    /// The server understood the statement or the login, and said no.
    #[error("MySQL error {code}: {message}")]
    Refused { code: u16, message: String },
    /// The configuration and the server do not fit together. The text names the fix.
    #[error("{0}")]
    Unfit(String),
}

impl Error {
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::ReadOnly)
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

    /// Says what was being done and how to mend it, if the server refused.
    pub(super) fn explain(self, explanation: impl FnOnce(&Self) -> String) -> Self {
        if matches!(self, Self::Refused { .. }) { Self::Unfit(explanation(&self)) } else { self }
    }
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        use mysql_async::Error::{Driver, Io, Server};
        match error {
            Server(error) => match error.code {
                // Under read_only, in a read-only transaction, under innodb_read_only.
                1290 | 1792 | 1836 => Self::ReadOnly,
                // Out of connections, shutting down, network trouble, a lock wait or a deadlock, killed, idle too long.
                1040 | 1053 | 1152 | 1156..=1161 | 1203 | 1205 | 1213 | 1226 | 1317 | 1927 | 3169 | 4031 => {
                    Self::Unavailable(error.message)
                }
                // Out of threads, offline, a cluster's node that is not ready or rolls back, a proxy with no server.
                1047 | 1135 | 1180 | 2002 | 2003 | 2013 | 3032 | 3100 | 3101 | 9001 | 9002 => {
                    Self::Unavailable(error.message)
                }
                code => Self::Refused { code, message: error.message },
            },
            Driver(DriverError::NoClientSslFlagFromServer) => Self::Unfit(
                "database.url asks for TLS, but the server has none; turn it on there, or change ssl-mode".into(),
            ),
            Io(IoError::Tls(error)) => tls_failure(&error),
            // This is how rustls reports a certificate that it does not accept.
            Io(IoError::Io(error)) if error.to_string().contains("certificate") => tls_failure(&error),
            Io(IoError::Io(error)) => Self::Unavailable(error.to_string()),
            other => Self::Unavailable(other.to_string()),
        }
    }
}

fn tls_failure(error: &dyn std::error::Error) -> Error {
    Error::Unfit(format!("TLS to MySQL failed: {error}; check the host name and ssl-ca in database.url"))
}
