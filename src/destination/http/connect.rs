//! How a destination is reached: TCP, the environment's proxy if there is one, and TLS.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use hyper::Uri;
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::connect::{
            HttpConnector,
            dns::{GaiResolver, Name},
            proxy::Tunnel,
        },
        proxy::matcher::Intercept,
    },
    rt::TokioIo,
};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

use super::{Protocol, Tls, connection::Tracked};

/// Finds out a silent connection that is idle. HTTP/2 has its own pings.
const KEEPALIVE: Duration = Duration::from_secs(15);
/// How long one of a host's addresses has before the next is tried beside it, as RFC 8305 advises.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);

pub type Connector = BoxCloneSyncService<Uri, TokioIo<Tracked<MaybeHttpsStream<TokioIo<TcpStream>>>>, BoxError>;
type Resolver = BoxCloneSyncService<Name, Vec<SocketAddr>, io::Error>;

/// `timeout` covers the name's lookup, TCP, the proxy and TLS together.
pub fn connector(
    proxy: Option<Intercept>,
    uri: &Uri,
    protocol: Protocol,
    tls: &Tls,
    timeout: Duration,
) -> anyhow::Result<Connector> {
    let resolver = Resolver::new(GaiResolver::new().map_response(Iterator::collect));
    connector_through(resolver, proxy, uri, protocol, tls, timeout)
}

fn connector_through(
    resolver: Resolver,
    proxy: Option<Intercept>,
    uri: &Uri,
    protocol: Protocol,
    tls: &Tls,
    timeout: Duration,
) -> anyhow::Result<Connector> {
    let first_address = Arc::new(AtomicUsize::new(0));
    let mut tcp = HttpConnector::new_with_resolver(resolver.map_response({
        let first_address = first_address.clone();
        move |mut addresses: Vec<SocketAddr>| {
            let first = first_address.load(Relaxed).checked_rem(addresses.len()).unwrap_or(0);
            addresses.rotate_left(first);
            addresses.into_iter()
        }
    }));
    tcp.set_connection_attempt_delay(Some(NEXT_ADDRESS_DELAY));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(3));
    let is_tls = uri.scheme_str() == Some("https");
    let is_forwarded = proxy.is_some() && !is_tls;
    let route = match proxy {
        Some(proxy) if is_tls => {
            let tunnel = Tunnel::new(proxy.uri().clone(), tcp);
            let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
            BoxCloneSyncService::new(tunnel.map_err(BoxError::from))
        }
        // Many proxies open a tunnel only to port 443.
        Some(proxy) => {
            let address = proxy.uri().clone();
            BoxCloneSyncService::new(tcp.map_request(move |_| address.clone()).map_err(BoxError::from))
        }
        None => BoxCloneSyncService::new(tcp.map_err(BoxError::from)),
    };

    let builder = HttpsConnectorBuilder::new().with_tls_config(tls.client_config(is_tls)?).https_or_http();
    let https = match protocol {
        Protocol::Http2 => builder.enable_http2().wrap_connector(route),
        Protocol::Negotiated => builder.enable_all_versions().wrap_connector(route),
    };

    Ok(Connector::new(service_fn(move |uri| {
        let (connecting, first_address) = (https.clone().oneshot(uri).boxed(), first_address.clone());
        async move {
            let first = first_address.load(Relaxed);
            let Ok(stream) = tokio::time::timeout(timeout, connecting).await else {
                // An address that accepts TCP and then hangs would win every race. Those that time out together move on once.
                first_address.fetch_max(first + 1, Relaxed);
                return Err(format!("no connection within {}", humantime::format_duration(timeout)).into());
            };
            Ok(TokioIo::new(Tracked::new(stream?, is_forwarded)))
        }
    })))
}

#[cfg(test)]
mod tests {
    use testkit::{FakeWebhook, SilentPort};
    use tokio::net::TcpListener;

    use super::*;

    /// Connects to a host that has these addresses.
    fn connect_to(
        addresses: Vec<SocketAddr>,
        hook: &FakeWebhook,
        timeout: Duration,
    ) -> impl AsyncFn() -> Result<(), String> {
        // With no port in the URL, each address keeps its own.
        let uri = Uri::from_static("https://localhost/");
        let resolver = Resolver::new(service_fn(move |_| std::future::ready(Ok(addresses.clone()))));
        let tls = Tls::trusting("webhook", hook.ca_file().as_deref()).unwrap();
        let connector = connector_through(resolver, None, &uri, Protocol::Negotiated, &tls, timeout).unwrap();
        async move || connector.clone().oneshot(uri.clone()).await.map(drop).map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_silent_address_gives_way_to_the_next_within_one_connect() {
        let (silent, hook) = (SilentPort::open().await, FakeWebhook::start_with_tls());
        let connect = connect_to(vec![silent.address(), hook.address()], &hook, Duration::from_secs(20));

        assert_eq!(connect().await, Ok(()));
        assert_eq!(hook.connections(), 1);
    }

    #[tokio::test]
    async fn after_a_handshake_that_hangs_the_next_address_goes_first() {
        let (hanging, hook) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), FakeWebhook::start_with_tls());
        let connect = connect_to(vec![hanging.local_addr().unwrap(), hook.address()], &hook, Duration::from_secs(3));

        let timed_out = Err("no connection within 3s".to_owned());
        assert_eq!(tokio::join!(connect(), connect()), (timed_out.clone(), timed_out));
        assert_eq!(connect().await, Ok(()));
    }
}
