//! A certificate authority made up at run time, and a server certificate signed by it.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::scratch_dir;

/// What the fakes present.
static LOOPBACK: LazyLock<TestCertificate> = LazyLock::new(|| TestCertificate::for_names(&["127.0.0.1", "localhost"]));

/// PEM files of a new authority and of a server certificate from it. They suit MySQL too.
pub struct TestCertificate(TempDir);

impl TestCertificate {
    pub fn for_names(names: &[&str]) -> Self {
        let files = Self(scratch_dir());
        files.generate(names, None).expect("generate certificates");
        files
    }

    /// It is its own authority. `openssl req -x509` marks it as a CA unless told not to.
    pub fn self_signed(names: &[&str], is_ca: bool) -> Self {
        let files = Self(scratch_dir());
        let is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
        files.generate(names, Some(is_ca)).expect("generate a certificate");
        files
    }

    pub fn ca_file(&self) -> PathBuf {
        self.0.path().join("ca.pem")
    }

    pub fn certificate_file(&self) -> PathBuf {
        self.0.path().join("certificate.pem")
    }

    pub fn key_file(&self) -> PathBuf {
        self.0.path().join("key.pem")
    }

    fn generate(&self, names: &[&str], self_signed_as: Option<IsCa>) -> anyhow::Result<()> {
        let key = KeyPair::generate()?;
        let mut parameters = CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        let (certificate, authority) = if let Some(is_ca) = self_signed_as {
            parameters.is_ca = is_ca;
            let certificate = parameters.self_signed(&key)?.pem();
            (certificate.clone(), certificate)
        } else {
            let mut authority = CertificateParams::default();
            authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            authority.distinguished_name.push(DnType::CommonName, "outbox-relay test authority");
            let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
            (parameters.signed_by(&key, &authority)?.pem(), authority.pem())
        };
        std::fs::write(self.ca_file(), authority)?;
        std::fs::write(self.certificate_file(), certificate)?;
        std::fs::write(self.key_file(), key.serialize_pem())?;
        Ok(())
    }

    /// With `clients`, a client must show a certificate from that one's authority.
    pub(crate) fn acceptor(&self, clients: Option<&Self>) -> anyhow::Result<TlsAcceptor> {
        let chain = vec![CertificateDer::from_pem_file(self.certificate_file())?];
        let key = PrivateKeyDer::from_pem_file(self.key_file())?;
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = match clients {
            Some(clients) => {
                let mut roots = RootCertStore::empty();
                roots.add(CertificateDer::from_pem_file(clients.ca_file())?)?;
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}

/// How a fake speaks TLS.
pub(crate) struct ServerTls {
    pub acceptor: TlsAcceptor,
    pub ca_file: PathBuf,
}

impl ServerTls {
    pub fn new(certificate: &TestCertificate, clients: Option<&TestCertificate>) -> Self {
        Self { acceptor: certificate.acceptor(clients).expect("set up TLS"), ca_file: certificate.ca_file() }
    }

    pub fn loopback() -> Self {
        Self::new(&LOOPBACK, None)
    }
}
