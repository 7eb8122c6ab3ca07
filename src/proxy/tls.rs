//! Loads TLS certificates: the gateway's own, and the authorities that sign those of outside services.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::config::{Protocol, Service, Tls};
use crate::peer::tls_provider;

pub fn load_certificate(tls: &Tls) -> Result<Arc<ServerConfig>> {
    let cert = tls.cert.get_ref().display();
    let key = tls.key.get_ref().display();
    let private_key = PrivateKeyDer::from_pem_slice(read(tls.key.get_ref())?.as_bytes())
        .with_context(|| format!("{key} holds no unencrypted PEM private key"))?;
    let mut config = ServerConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(read_certificates(tls.cert.get_ref())?, private_key)
        .with_context(|| format!("cannot serve {cert} with {key}"))?;
    config.alpn_protocols = [Protocol::Http2, Protocol::Http1].map(alpn).into();
    Ok(config.into())
}

/// Returns the authorities that may sign a service's certificate. The list is empty for a service without TLS.
pub fn authorities_of(service: &Service) -> Result<Vec<CertificateDer<'static>>> {
    match &service.ca_file {
        _ if !service.url.uses_tls => Ok(Vec::new()),
        Some(file) => read_certificates(file.get_ref()),
        None => Ok(rustls_native_certs::load_native_certs().certs),
    }
}

/// Builds the CLI's TLS settings. The system's authorities are slow to read, so they are loaded only if
/// `is_needed`.
pub fn system_client_config(is_needed: bool) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if is_needed {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    trusting(roots)
}

fn trusting(roots: RootCertStore) -> Result<ClientConfig> {
    let config = ClientConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions()?;
    Ok(config.with_root_certificates(roots).with_no_client_auth())
}

pub(super) fn client_config(
    authorities: &[CertificateDer<'static>],
    protocol: Protocol,
) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities.iter().cloned());
    ensure!(
        !roots.is_empty(),
        "there is no certificate authority to trust; install the system's, or set `ca_file`"
    );
    let mut config = trusting(roots)?;
    config.alpn_protocols = vec![alpn(protocol)];
    Ok(config.into())
}

fn alpn(protocol: Protocol) -> Vec<u8> {
    if protocol == Protocol::Http2 { "h2" } else { "http/1.1" }.into()
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(read(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

/// Reads a text file, without its byte order mark.
fn read(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
