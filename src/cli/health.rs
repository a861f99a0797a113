//! `outbox-relay health`: a container's health check, for images without curl.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, ensure};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::config::Config;

/// Shorter than the 5 s that the shipped health checks allow, so that they record the reason.
const TIMEOUT: Duration = Duration::from_secs(4);

pub async fn run(config: &Config) -> anyhow::Result<()> {
    let mut address = config.http.listen;
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    let url = format!("http://{address}/healthz");
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let response = async { anyhow::Ok(tokio::time::timeout(TIMEOUT, client.get(url.parse()?)).await??) }.await;
    let status =
        response.with_context(|| format!("no answer from {url}; is a relay running with this http.listen?"))?.status();
    ensure!(status.is_success(), "{url} answered {status}; is another program listening there?");
    super::output::print("ok")
}
