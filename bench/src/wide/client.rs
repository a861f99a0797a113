//! The HTTP client with which the benchmark itself posts.

use reqwest::Client;
use testkit::PATIENCE;

/// For plain HTTP on loopback: no proxy, and no roots to load.
pub(super) fn http_client() -> Client {
    Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE).build().expect("an HTTP client")
}
