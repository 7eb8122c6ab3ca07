//! Derives the gossip keys and the TLS certificate authority from the cluster's name and secret.

use std::sync::Arc;

use anyhow::Result;
use aws_lc_rs::aead::{CHACHA20_POLY1305, LessSafeKey, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk, Salt};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::config::{Name, Secret};

/// The name in every node's certificate. The greeting that follows the TLS handshake identifies the member.
pub(super) const TLS_NAME: &str = "peer.ringway";

/// The bytes that precede the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410, section 7).
const ED25519_PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Returns the cryptography provider for all of Ringway's TLS.
pub fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

#[derive(Clone)]
pub struct Keys {
    /// One HKDF root key for each secret. The list is never empty. This node seals and signs with the first key. It
    /// also accepts the other keys from peers, which allows the secret to be rotated.
    roots: Vec<Prk>,
    has_secret: bool,
}

pub(super) struct MutualTls {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Keys {
    /// Derives the root keys. Without a secret, packets are still sealed, but with a key that anyone can derive.
    /// Such a key keeps out other clusters and stray packets, but not an attacker.
    pub fn new(cluster: &Name, secrets: &[Secret]) -> Self {
        let salt = Salt::new(HKDF_SHA256, format!("ringway cluster {cluster}").as_bytes());
        let texts = secrets.iter().map(Secret::expose).chain(secrets.is_empty().then_some(""));
        Self {
            roots: texts.map(|text| salt.extract(text.as_bytes())).collect(),
            has_secret: !secrets.is_empty(),
        }
    }

    /// Derives the keys for the packets of `sender`, one for each secret. Each process has its own key, so a
    /// counter is a safe nonce.
    pub(super) fn for_packets_of(&self, sender: &[u8]) -> impl Iterator<Item = LessSafeKey> {
        self.roots.iter().map(move |root| {
            let purpose = [b"gossip", sender];
            let key = root.expand(&purpose, &CHACHA20_POLY1305).expect("a key is short enough for HKDF");
            LessSafeKey::new(UnboundKey::from(key))
        })
    }

    /// Returns the TLS configuration for peer links, or `None` if there is no secret.
    ///
    /// Every node with the secret derives the same certificate authority, and uses it to issue itself a new
    /// certificate. Certificates do not expire, so a wrong clock cannot break a link.
    pub(super) fn mutual_tls(&self) -> Result<Option<MutualTls>> {
        if !self.has_secret {
            return Ok(None);
        }
        let authorities = self.roots.iter().map(Self::authority).collect::<Result<Vec<_>>>()?;
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate = CertificateParams::new([TLS_NAME.into()])?.signed_by(&key, &authorities[0])?;
        let chain = vec![certificate.der().clone()];
        let key = PrivateKeyDer::from(PrivatePkcs8KeyDer::from(key.serialize_der()));

        let mut roots = RootCertStore::empty();
        authorities.iter().try_for_each(|authority| roots.add(authority.der().clone()))?;
        let roots = Arc::new(roots);
        let mut server = ServerConfig::builder_with_provider(tls_provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone(), tls_provider()).build()?,
            )
            .with_single_cert(chain.clone(), key.clone_key())?;
        // Disable session tickets. All peers share one TLS name, so a client would usually present a ticket to a
        // node that did not issue it.
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(tls_provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Some(MutualTls { client: client.into(), server: server.into() }))
    }

    /// Derives a certificate authority from a root key.
    fn authority(root: &Prk) -> Result<CertifiedIssuer<'static, KeyPair>> {
        let mut seed = [0; 32];
        let derived = root.expand(&[b"tls authority"], HKDF_SHA256).and_then(|key| key.fill(&mut seed));
        derived.expect("a seed is as long as the hash");
        let key = PrivatePkcs8KeyDer::from([ED25519_PKCS8_PREFIX, &seed].concat());
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.distinguished_name.push(DnType::CommonName, "Ringway cluster");
        Ok(CertifiedIssuer::self_signed(params, KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519)?)?)
    }
}
