//! The gateway's certificate.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::Tls;
use crate::peer::tls_provider;

pub fn load_certificate(tls: &Tls) -> Result<Arc<ServerConfig>> {
    let (cert, key) = (tls.cert.display(), tls.key.display());
    let chain: Vec<_> = CertificateDer::pem_slice_iter(read(&tls.cert)?.as_bytes())
        .collect::<Result<_, _>>()
        .with_context(|| format!("{cert} is not valid PEM"))?;
    ensure!(!chain.is_empty(), "{cert} holds no PEM certificate");
    let private_key = PrivateKeyDer::from_pem_slice(read(&tls.key)?.as_bytes())
        .with_context(|| format!("{key} holds no unencrypted PEM private key"))?;
    let mut config = ServerConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, private_key)
        .with_context(|| format!("cannot serve {cert} with {key}"))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config.into())
}

fn read(path: &std::path::Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
