//! A certificate authority made up at run time, and a server certificate signed by it.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::scratch_dir;

/// What the fakes present.
pub(super) static LOOPBACK: LazyLock<TestCertificate> =
    LazyLock::new(|| TestCertificate::for_names(&["127.0.0.1", "localhost"]));

/// PEM files of a new authority and of a server certificate from it. They suit MySQL too.
pub struct TestCertificate(TempDir);

impl TestCertificate {
    pub fn for_names(names: &[&str]) -> Self {
        let files = Self(scratch_dir());
        files.generate(names).expect("generate certificates");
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

    fn generate(&self, names: &[&str]) -> anyhow::Result<()> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "outbox-relay test authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let names: Vec<String> = names.iter().map(ToString::to_string).collect();
        let certificate = CertificateParams::new(names)?.signed_by(&key, &authority)?;
        std::fs::write(self.ca_file(), authority.pem())?;
        std::fs::write(self.certificate_file(), certificate.pem())?;
        std::fs::write(self.key_file(), key.serialize_pem())?;
        Ok(())
    }

    pub(crate) fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let chain = vec![CertificateDer::from_pem_file(self.certificate_file())?];
        let key = PrivateKeyDer::from_pem_file(self.key_file())?;
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}
