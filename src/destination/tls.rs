//! Whom a destination's connections trust, what they show of themselves, and why a handshake failed.

use std::{path::Path, sync::Arc};

use anyhow::{Context, anyhow, bail, ensure};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::{config::read_text, problem::problem};

pub struct Tls {
    /// The only authorities to trust. With none, the system's are.
    roots: Arc<RootCertStore>,
    identity: Option<Arc<SingleCertAndKey>>,
}

impl Tls {
    pub fn trusting(section: &str, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        if let Some(file) = ca_file {
            roots.add_parsable_certificates(certificates(file).with_context(|| format!("{section}.ca_file"))?);
            ensure!(!roots.is_empty(), "{section}.ca_file: {} holds no valid certificate", file.display());
        }
        Ok(Self { roots: roots.into(), identity: None })
    }

    /// With no `key_file`, the key is in the certificate's file.
    pub fn with_identity(
        self,
        section: &str,
        cert_file: Option<&Path>,
        key_file: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let Some(cert_file) = cert_file else {
            ensure!(
                key_file.is_none(),
                problem!("{section}.client_key_file needs its certificate"; "set client_cert_file too")
            );
            return Ok(self);
        };
        let chain = certificates(cert_file).with_context(|| format!("{section}.client_cert_file"))?;
        let key = private_key(key_file.unwrap_or(cert_file)).with_context(|| format!("{section}.client_key_file"))?;
        let identity = match CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()) {
            Ok(identity) => identity,
            Err(rustls::Error::InconsistentKeys(_)) => {
                bail!("{section}.client_key_file is not the key of the first certificate in client_cert_file")
            }
            Err(error) => bail!(
                problem!("{section}.client_cert_file: {error}"; "it takes an X.509 version 3 certificate, with an ECDSA, Ed25519 or RSA key of 2,048 bits or more")
            ),
        };
        Ok(Self { identity: Some(Arc::new(identity.into())), ..self })
    }

    /// A host without the system's authorities can still use plain `http://`.
    pub fn client_config(&self, is_used: bool) -> anyhow::Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?;
        let builder = if self.roots.is_empty() && is_used {
            builder.with_platform_verifier().map_err(
                |error| problem!("cannot set up TLS: {error}"; "install the system's CA certificates, or set ca_file"),
            )?
        } else {
            builder.with_root_certificates(self.roots.clone())
        };
        Ok(match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.clone()),
            None => builder.with_no_client_auth(),
        })
    }
}

fn certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(read_text(file)?.as_bytes()).flatten().collect();
    ensure!(!found.is_empty(), "{} holds no certificate in PEM form", file.display());
    Ok(found)
}

/// The parser's own error may quote a line of the key.
fn private_key(file: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read_text(file)?.as_bytes())
        .map_err(|_| anyhow!("{} holds no private key in PEM form and without a password", file.display()))
}

/// What fixes this failure, if it is about a certificate.
pub fn certificate_fix(error: &str) -> Option<&'static str> {
    let (_, detail) = error.split_once("invalid peer certificate: ").or(error.split_once("received fatal alert: "))?;
    let says = |words: &[&str]| words.iter().any(|word| detail.contains(word));
    Some(if says(&["CaUsedAsEndEntity"]) {
        "the receiver shows an authority's certificate as its own: make it again with a subjectAltName and \
         `-addext basicConstraints=CA:FALSE`"
    } else if says(&["UnknownIssuer"]) {
        "set ca_file to the authority that issued the receiver's certificate"
    } else if says(&["not valid for name"]) {
        "use a host name that the certificate's subjectAltName lists"
    } else if error.contains("alert") && says(&["Certificate", "UnknownCA", "DecryptError"]) {
        "set client_cert_file to a certificate that the receiver accepts"
    } else {
        return None;
    })
}
