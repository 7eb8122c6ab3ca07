//! A certificate for `localhost` that is its own authority.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub struct Certificate {
    der: CertificateDer<'static>,
    files: TempDir,
}

impl Certificate {
    /// Saved as on Windows.
    pub fn new() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let certificate = Self { der: made.cert.der().clone(), files: TempDir::new().unwrap() };
        for (file, pem) in [("cert", made.cert.pem()), ("key", made.signing_key.serialize_pem())] {
            std::fs::write(certificate.path(file), format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
        }
        certificate
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.files.path().join(file)
    }

    /// Has a gateway serve it.
    pub fn config(&self) -> String {
        format!("tls = {{ cert = {:?}, key = {:?} }}", self.path("cert"), self.path("key"))
    }

    /// Connects, trusting only this certificate.
    pub async fn connect(&self, to: SocketAddr, protocol: &str) -> std::io::Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.der.clone()).unwrap();
        let config =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let mut config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        TlsConnector::from(Arc::new(config))
            .connect(ServerName::try_from("localhost").unwrap(), TcpStream::connect(to).await?)
            .await
    }
}
