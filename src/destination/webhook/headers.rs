//! Which headers the configuration and a row may set.

use hyper::header::{HeaderName, HeaderValue};

use crate::{
    destination::KIND_HEADER,
    problem::{Problem, problem},
};

pub const ID: &str = "webhook-id";
pub const TIMESTAMP: &str = "webhook-timestamp";
pub const SIGNATURE: &str = "webhook-signature";

/// Only the relay sets these.
const RELAYS_OWN: [&str; 6] = [ID, TIMESTAMP, SIGNATURE, KIND_HEADER, "host", "content-length"];
/// These would change where the request ends, or what becomes of its connection.
const OF_THE_CONNECTION: [&str; 10] = [
    "connection",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub fn is_relays_own(name: &HeaderName) -> bool {
    RELAYS_OWN.contains(&name.as_str())
}

/// The error goes on a sentence about the header, and quotes no value.
pub fn parse(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), Problem> {
    let name = HeaderName::try_from(name)
        .map_err(|_| problem!("has a name that HTTP does not allow"; "use letters, digits and `-`"))?;
    if OF_THE_CONNECTION.contains(&name.as_str()) {
        return Err(problem!("is about the connection, and would break the request"; "remove it"));
    }
    // HTTP/2 refuses blanks at a value's ends.
    let value = HeaderValue::from_bytes(value.trim_matches([' ', '\t']).as_bytes());
    Ok((
        name,
        value.map_err(|_| problem!("has a line break or another control character in its value"; "remove that"))?,
    ))
}
