//! What to do about each kind of failure.

use crate::{row::Cause, store::Error};

const ACCESS_DENIED: u16 = 1045;

pub fn for_database(error: &Error) -> &'static str {
    match error {
        Error::Refused { code: ACCESS_DENIED, .. } => "The user or the password is wrong. Fix it, and reload.",
        Error::ReadOnly | Error::Replica { .. } => {
            "Make database.url lead to the primary. The relay then goes on by itself."
        }
        error if error.is_temporary() => "Check the server and the network. The relay connects again by itself.",
        _ => "Run `outbox-relay doctor`, which prints the fix.",
    }
}

pub fn for_cause(cause: Cause) -> &'static str {
    use Cause::*;
    match cause {
        Unregistered => "Check that fcm.clear_token is set, so that dead tokens are cleared.",
        NoToken => "Check that the apps still register their tokens.",
        SenderIdMismatch => "Install a key of the apps' Firebase project, and reload.",
        ThirdPartyAuth => "Renew those credentials in the Firebase console.",
        QuotaExceeded | RateLimited => "Send less, as with a lower dispatch.rate_limit, or raise the quota.",
        Internal | Unavailable => "The fault is at the destination. The relay goes on by itself when it is back.",
        Timeout | Transport => "Check that the destination runs, and the DNS, firewall and proxy of this host.",
        Credentials => "Install a working key or secret, and reload. Waiting does not help.",
        WrongUrl => "Correct the URL, and reload. Waiting does not help.",
        InvalidArgument | Rejected | BadMessage | NotLoaded => {
            "`outbox-relay show ID` gives a row's reason. Fix the writer, the template or the receiver, then replay."
        }
        LoadFailed => "Run `outbox-relay doctor`. Restore the grant, or fix message.load and reload.",
        NoTemplate => "`outbox-relay doctor` lists the kinds. Add their templates, and reload.",
        NoDestination => "Add the destination that the rows name, and reload.",
        NoTopic => "Create the topic or the exchange, and let the relay's user write to it.",
        Unroutable => "Bind a queue to the routing key.",
        ZoneMismatch => "Set database.time_zone to the zone that the application writes in, and reload.",
        TokenChanged | Blocked | NotStarted | Expired | Cancelled | Replayed => "`outbox-relay list` shows the rows.",
    }
}
