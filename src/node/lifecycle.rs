//! Reloads a node's config, and stops a node gracefully. Signals trigger both.

use anyhow::Result;
use futures_util::future::join_all;
use serde_json::json;
use tracing::{error, info, warn};

use super::Node;
use crate::config::{Config, Flags, Tokens};
use crate::proxy::load_certificate;
use crate::runtime::{sleep, timeout};

impl Node {
    pub(super) fn reload(&self, flags: &Flags) {
        match self.try_reload(flags) {
            Ok(()) => {
                info!("reloaded the routes, services, policies, certificates and tokens");
                self.api.events.announce("reload", &json!({ "ok": true }));
                self.reload_failed.set(0);
            }
            Err(cause) => {
                error!("the old config stays, since the new one is not valid: {cause:#}");
                self.api.events.announce("reload", &json!({ "ok": false, "error": format!("{cause:#}") }));
                self.reload_failed.set(1);
            }
        }
    }

    /// Applies the settings that can be reloaded. Every step that can fail comes before the first change, so an
    /// error leaves the old config intact.
    fn try_reload(&self, flags: &Flags) -> Result<()> {
        let config = Config::load(flags)?;
        anyhow::ensure!(
            (config.tls.is_some(), config.api_tls.is_some())
                == (self.config.tls.is_some(), self.config.api_tls.is_some()),
            "turning TLS on or off needs a restart"
        );
        let certificate = config.tls.as_ref().map(load_certificate).transpose()?;
        let api_certificate = config.api_tls.as_ref().map(load_certificate).transpose()?;
        let tokens = Tokens::read()?;
        self.dispatch.plan.reload(&config)?;
        self.gateway.certificate.store(certificate);
        self.api.certificate.store(api_certificate);
        self.api.tokens.store(tokens.into());

        // Warn if any setting that cannot be reloaded has changed.
        let Config { routes, services, policies, tls, api_tls, .. } = self.config.clone();
        if (Config { routes, services, policies, tls, api_tls, ..config }) != self.config {
            warn!("other settings have changed too, and take effect at the next start");
        }
        Ok(())
    }

    pub async fn stop(&self) {
        let Self { gateway, cluster, .. } = self;
        let settings = self.config.shutdown;
        // During the grace period the keys move away and the load balancer notices. Requests that still arrive are
        // served.
        self.stopping.cancel();
        cluster.membership.update_profile(|me| me.is_stopping = true);
        gateway.callers.stop_keeping_alive();
        let leave_store = async || {
            cluster.store.hand_over().await;
            cluster.store.until_dispensable().await;
        };
        tokio::join!(sleep(settings.grace), leave_store());

        self.dispatch.stop_streams.cancel();
        let finished = async {
            // The API closes last, since the app may call services until its last request is done.
            tokio::join!(gateway.callers.close(), gateway.peers.close());
            join_all(self.releasers.iter().map(|releaser| releaser.release_all())).await;
            cluster.lease.close().await;
            self.api.server.close().await;
        };
        if timeout(settings.timeout, finished).await.is_err() {
            warn!("`shutdown.timeout` has passed; cutting off the requests that are still open");
            self.releasers.iter().for_each(|releaser| releaser.give_up());
        }
        // Check again that the store can spare this node, because another voter may have stopped in the meantime.
        leave_store().await;
        cluster.membership.leave().await;
    }
}
