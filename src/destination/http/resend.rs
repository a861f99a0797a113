//! Which failed requests are sent again at once.

use std::error::Error;

use hyper_util::client::legacy;

use super::connection::History;

pub enum Resend {
    /// An HTTP/2 client has one connection. It replaces that once, for all its requests.
    OnTheSameClient,
    /// The pool's other HTTP/1.1 connections may be just as stale.
    OnANewConnection,
}

/// A server may close an idle connection just as a request is put on it. That says nothing about the row or the server.
pub fn after(error: &legacy::Error) -> Option<Resend> {
    let http2_error = causes(error).find_map(|cause| cause.downcast_ref::<h2::Error>());
    if http2_error.is_some_and(was_turned_away) {
        return Some(Resend::OnTheSameClient);
    }
    let connection = error.connect_info()?;
    let history = History::of(connection).filter(|history| history.has_had_a_reply())?;
    if !connection.is_negotiated_h2() {
        return (!history.has_read_since_write()).then_some(Resend::OnANewConnection);
    }
    // A reset is the answer to this one request, on a connection that works.
    if http2_error.is_some_and(h2::Error::is_reset) {
        return None;
    }
    // The pool may not have seen the break yet.
    connection.poison();
    Some(Resend::OnTheSameClient)
}

pub fn causes(error: &legacy::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(Some(error as &dyn Error), |&error| error.source())
}

/// Whether an HTTP/2 server has said that it did not look at the request.
fn was_turned_away(error: &h2::Error) -> bool {
    let reason = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(reason)
}
