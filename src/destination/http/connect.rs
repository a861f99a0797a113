//! How a destination is reached: TCP, the environment's proxy if there is one, and TLS.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use hyper::Uri;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::Matcher,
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
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use super::Protocol;
use crate::config::read_text;

/// Finds out a silent connection that is idle. HTTP/2 has its own pings.
const KEEPALIVE: Duration = Duration::from_secs(15);

pub type Connector = HttpsConnector<BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>>;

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

pub fn connector(uri: &Uri, protocol: Protocol, authorities: &Authorities) -> anyhow::Result<Connector> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(3));
    let route = match Matcher::from_env().intercept(uri) {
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
    Ok(match protocol {
        Protocol::Http2 => builder.enable_http2().wrap_connector(route),
        Protocol::Negotiated => builder.enable_all_versions().wrap_connector(route),
    })
}
