//! How a destination is reached: TCP, the environment's proxy if there is one, and TLS.

use std::{
    io,
    net::SocketAddr,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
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
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

use super::{Protocol, connection::Tracked};
use crate::config::read_text;

/// Finds out a silent connection that is idle. HTTP/2 has its own pings.
const KEEPALIVE: Duration = Duration::from_secs(15);
/// How long one of a host's addresses has before the next is tried beside it, as RFC 8305 advises.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);

pub type Connector = BoxCloneSyncService<Uri, TokioIo<Tracked<MaybeHttpsStream<TokioIo<TcpStream>>>>, BoxError>;
type Resolver = BoxCloneSyncService<Name, Vec<SocketAddr>, io::Error>;

/// The only certificate authorities to trust. With none, the system's are.
pub struct Authorities(Arc<RootCertStore>);

impl Authorities {
    pub fn read(ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        if let Some(file) = ca_file {
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(read_text(file)?.as_bytes()).flatten());
            ensure!(!roots.is_empty(), "{} holds no certificate in PEM form", file.display());
        }
        Ok(Self(roots.into()))
    }
}

/// `timeout` covers the name's lookup, TCP, the proxy and TLS together.
pub fn connector(
    uri: &Uri,
    protocol: Protocol,
    authorities: &Authorities,
    timeout: Duration,
) -> anyhow::Result<Connector> {
    let resolver = Resolver::new(GaiResolver::new().map_response(Iterator::collect));
    connector_through(resolver, Matcher::from_env().intercept(uri), uri, protocol, authorities, timeout)
}

fn connector_through(
    resolver: Resolver,
    proxy: Option<Intercept>,
    uri: &Uri,
    protocol: Protocol,
    authorities: &Authorities,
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
    let route = match proxy {
        Some(proxy) => {
            ensure!(
                proxy.uri().scheme_str() == Some("http"),
                "the proxy's URL must start with http://; check HTTPS_PROXY"
            );
            let tunnel = Tunnel::new(proxy.uri().clone(), tcp);
            let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
            BoxCloneSyncService::new(tunnel.map_err(BoxError::from))
        }
        None => BoxCloneSyncService::new(tcp.map_err(BoxError::from)),
    };

    let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?;
    let tls = if authorities.0.is_empty() && uri.scheme_str() == Some("https") {
        tls.with_platform_verifier()
            .context("cannot set up TLS; install the system's CA certificates, or set ca_file")?
    } else {
        tls.with_root_certificates(authorities.0.clone())
    };
    let builder = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth()).https_or_http();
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
            Ok(TokioIo::new(Tracked::new(stream?)))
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
        let authorities = Authorities::read(hook.ca_file().as_deref()).unwrap();
        let connector = connector_through(resolver, None, &uri, Protocol::Negotiated, &authorities, timeout).unwrap();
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
