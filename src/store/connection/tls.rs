//! TLS to MySQL: the URL's `ssl-*` parameters, read as the `mysql` client reads them, and why a handshake failed.

use std::{net::IpAddr, path::Path};

use anyhow::{Context, bail, ensure};
use mysql_async::{ClientIdentity, IoError, SslOpts};
use rustls::{AlertDescription as Alert, CertificateError};
use url::Url;

use crate::{config::read_text, problem::problem, store::Error};

/// mysql_async 0.37.1 skips the check of the name only if the error's text holds `NotValidForName`. rustls no longer
/// writes that word, but it does quote the name that was asked for. It checks the name last, after the chain.
const ANY_NAME: &str = "NotValidForName.invalid";

/// Returns the options, and whether a server without TLS is acceptable too.
pub(in crate::store) fn options(url: &Url, host: &str) -> anyhow::Result<(Option<SslOpts>, bool)> {
    let (mut mode, mut ca, mut certificate, mut key) = (None, None, None, None);
    for (name, value) in url.query_pairs() {
        let pem = || read_text(Path::new(&*value)).map(String::into_bytes).with_context(|| name.to_string());
        match name.to_lowercase().replace(['-', '_'], "").as_str() {
            "sslmode" => mode = Some(value.to_uppercase().replace('-', "_")),
            "sslca" => ca = Some(pem()?),
            "sslcert" => certificate = Some(pem()?),
            "sslkey" => key = Some(pem()?),
            _ => bail!(
                problem!("unknown parameter {name:?}"; "the known ones are ssl-mode, ssl-ca, ssl-cert and ssl-key")
            ),
        }
    }
    ensure!(certificate.is_some() == key.is_some(), problem!("ssl-cert and ssl-key go together"; "give both"));

    let mode = mode.as_deref().unwrap_or(match (&ca, &certificate) {
        (Some(_), _) => "VERIFY_IDENTITY",
        (None, Some(_)) => "REQUIRED",
        (None, None) if is_loopback(host) => "DISABLED",
        (None, None) => "PREFERRED",
    });

    let identity = certificate.zip(key).map(|(certificate, key)| ClientIdentity::new(certificate.into(), key.into()));
    let options = SslOpts::default().with_client_identity(identity);
    let options = match (mode, ca) {
        ("DISABLED", None) => None,
        ("PREFERRED" | "REQUIRED", None) => Some(options.with_danger_accept_invalid_certs(true)),
        ("VERIFY_CA", Some(ca)) => Some(
            trust_only(options, ca)
                .with_danger_skip_domain_validation(true)
                .with_danger_tls_hostname_override(Some(ANY_NAME)),
        ),
        ("VERIFY_CA", None) => {
            bail!(
                problem!("ssl-mode=VERIFY_CA has no authority to check against"; "add ssl-ca=FILE, or use VERIFY_IDENTITY")
            )
        }
        ("VERIFY_IDENTITY", Some(ca)) => Some(trust_only(options, ca)),
        ("VERIFY_IDENTITY", None) => Some(options),
        ("DISABLED" | "PREFERRED" | "REQUIRED", Some(_)) => {
            bail!(problem!("ssl-mode={mode} would ignore ssl-ca"; "use VERIFY_CA or VERIFY_IDENTITY, or remove ssl-ca"))
        }
        _ => bail!(
            problem!("unknown ssl-mode {mode:?}"; "use DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY")
        ),
    };
    Ok((options, mode == "PREFERRED"))
}

fn trust_only(options: SslOpts, ca: Vec<u8>) -> SslOpts {
    options.with_root_certs(vec![ca.into()]).with_disable_built_in_roots(true)
}

pub(in crate::store) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Explains an error of TLS that another try would not fix.
pub(in crate::store) fn failure(error: &IoError) -> Option<Error> {
    let (problem, fix) = match error {
        // Raised before the handshake, so about this side's files.
        IoError::Tls(error) if is_version_1(error) => ("ssl-cert is an X.509 version 1 certificate".into(), REISSUE),
        IoError::Tls(error) => (error.to_string(), "check the host name, ssl-ca, ssl-cert and ssl-key in database.url"),
        IoError::Io(error) => match error.get_ref()?.downcast_ref::<rustls::Error>()? {
            error if is_version_1(error) => ("the server has an X.509 version 1 certificate".into(), REISSUE),
            error => (error.to_string(), handshake_fix(error)?),
        },
    };
    Some(Error::Tls { problem, fix })
}

const REISSUE: &str = "only version 3 works, in any ssl-mode: issue it again with an extension, \
                       such as a subjectAltName in the -extfile of `openssl x509 -req`";

/// rustls has no variant of its own for this error of its certificate parser.
fn is_version_1(error: &impl std::fmt::Debug) -> bool {
    format!("{error:?}").contains("UnsupportedCertVersion")
}

fn handshake_fix(error: &rustls::Error) -> Option<&'static str> {
    use CertificateError::*;
    use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible};
    Some(match error {
        InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "put one of the certificate's names in database.url, or use ssl-mode=VERIFY_CA, which checks no name"
        }
        InvalidCertificate(Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. }) => {
            "renew the server's certificate, or check this host's clock"
        }
        InvalidCertificate(Other(other)) if other.to_string().contains("CaUsedAsEndEntity") => {
            "the server shows an authority's certificate as its own: make it again with `-addext basicConstraints=CA:FALSE`"
        }
        InvalidCertificate(_) => "set ssl-ca in database.url to the authority that issued the server's certificate",
        AlertReceived(
            Alert::BadCertificate | Alert::CertificateExpired | Alert::CertificateRequired | Alert::UnknownCA,
        ) => "set ssl-cert and ssl-key in database.url to a certificate that the server accepts",
        PeerIncompatible(_) | AlertReceived(Alert::HandshakeFailure | Alert::ProtocolVersion) => {
            "let the server offer TLS 1.3, or TLS 1.2 with an ECDHE cipher"
        }
        _ => return None,
    })
}
