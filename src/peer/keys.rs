//! Derives the gossip keys and the TLS authority from the cluster's name and secret.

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

/// Every node's certificate has this name. Which member it is, is settled inside the tunnel.
pub(super) const TLS_NAME: &str = "peer.ringway";

/// What stands before the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410, section 7).
const ED25519_PKCS8_HEAD: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// The cryptography behind all of Ringway's TLS.
pub fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

#[derive(Clone)]
pub struct Keys {
    /// The first is this node's own. Any other is accepted from peers, while the secret is rotated.
    roots: Vec<Prk>,
    is_secret: bool,
}

pub(super) struct MutualTls {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Keys {
    /// With no secret, packets are still sealed, under a key that anyone could derive. That keeps out
    /// other clusters and stray packets, though not an attacker.
    pub fn new(cluster: &Name, secrets: &[Secret]) -> Self {
        let salt = Salt::new(HKDF_SHA256, format!("ringway cluster {cluster}").as_bytes());
        let texts = secrets.iter().map(Secret::expose).chain(secrets.is_empty().then_some(""));
        Self {
            roots: texts.map(|text| salt.extract(text.as_bytes())).collect(),
            is_secret: !secrets.is_empty(),
        }
    }

    /// One for each secret. Each process seals under a key of its own, so a counter is a safe nonce.
    pub(super) fn for_packets_of(&self, sender: &[u8]) -> impl Iterator<Item = LessSafeKey> {
        self.roots.iter().map(move |root| {
            let purpose = [b"gossip", sender];
            let key = root.expand(&purpose, &CHACHA20_POLY1305).expect("a key is short enough for HKDF");
            LessSafeKey::new(UnboundKey::from(key))
        })
    }

    /// Every holder of the secret derives the same authority, and signs itself a fresh certificate.
    /// Certificates do not expire, so a wrong clock cuts no link.
    pub(super) fn mutual_tls(&self) -> Result<Option<MutualTls>> {
        if !self.is_secret {
            return Ok(None);
        }
        let authorities = self.roots.iter().map(Self::authority).collect::<Result<Vec<_>>>()?;
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let chain =
            vec![CertificateParams::new([TLS_NAME.into()])?.signed_by(&key, &authorities[0])?.der().clone()];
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
        // All peers share one name, so a ticket would mostly be shown to a node that never issued it.
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(tls_provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Some(MutualTls { client: client.into(), server: server.into() }))
    }

    fn authority(root: &Prk) -> Result<CertifiedIssuer<'static, KeyPair>> {
        let mut seed = [0; 32];
        let derived = root.expand(&[b"tls authority"], HKDF_SHA256).and_then(|key| key.fill(&mut seed));
        derived.expect("a seed is as long as the hash");
        let key = PrivatePkcs8KeyDer::from([ED25519_PKCS8_HEAD, &seed].concat());
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.distinguished_name.push(DnType::CommonName, "Ringway cluster");
        Ok(CertifiedIssuer::self_signed(params, KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519)?)?)
    }
}
