//! The environment's proxy. One that cannot be used is an error: going round it could break a network's rules.

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use url::Url;

use crate::problem::problem;

/// `None` if requests to `uri` go direct.
pub fn for_uri(uri: &Uri) -> anyhow::Result<Option<Intercept>> {
    let Some((name, text)) = setting(uri.scheme_str().unwrap_or_default()).or_else(|| setting("all")) else {
        return Ok(None);
    };
    let exceptions = setting("no").map(|(_, hosts)| hosts).unwrap_or_default();
    let url = Url::parse(&if text.contains("://") { text } else { format!("http://{text}") });
    let matcher = url.ok().and_then(|url| Matcher::builder().all(url.as_str()).no(exceptions).build_strict().ok());
    let proxy = matcher.map(|matcher| matcher.intercept(uri));
    // The value may hold a password.
    proxy
        .filter(|proxy| proxy.as_ref().is_none_or(|proxy| proxy.uri().scheme_str() == Some("http")))
        .ok_or_else(|| problem!("{name} is not the URL of an HTTP proxy"; "write it as http://host:port").into())
}

/// The name and value of `HTTPS_PROXY`, `NO_PROXY` or the like, in either case.
fn setting(prefix: &str) -> Option<(String, String)> {
    let name = format!("{prefix}_proxy");
    [name.to_uppercase(), name].into_iter().find_map(|name| {
        let value = std::env::var_os(&name)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then_some((name, value))
    })
}
