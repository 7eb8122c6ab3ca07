//! Detects a load balancer that is missing from `trusted_proxies`, and reports it once.

use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crate::gossip::Membership;
use crate::runtime::{self, HashMap, sleep};

/// An address that has sent this many requests with forwarding headers is taken for a proxy.
const MIN_REQUESTS: u32 = 10;
/// The counts are cleared when they cover this many addresses.
const MAX_COUNTED: usize = 1024;
/// `ringway status` stops showing the address once the address has sent no such request for this long.
const QUIET_TIME: Duration = Duration::from_secs(600);

pub struct UntrustedProxies {
    membership: Membership,
    counts: Mutex<HashMap<IpAddr, u32>>,
    /// The one address that has been reported.
    reported: OnceLock<IpAddr>,
    /// Whether the reported address has sent such a request since the last check.
    is_active: Arc<AtomicBool>,
}

impl UntrustedProxies {
    pub fn new(membership: Membership) -> Self {
        Self { membership, counts: Mutex::default(), reported: OnceLock::new(), is_active: Arc::default() }
    }

    /// Counts a request whose forwarding headers were removed.
    pub fn count(&self, address: IpAddr) {
        if let Some(reported) = self.reported.get() {
            if *reported == address && !self.is_active.load(Relaxed) {
                self.is_active.store(true, Relaxed);
            }
            return;
        }
        let mut counts = self.counts.lock().expect("no holder panics");
        if counts.len() == MAX_COUNTED {
            counts.clear();
        }
        let count = counts.entry(address).or_default();
        *count += 1;
        if *count >= MIN_REQUESTS && self.reported.set(address).is_ok() {
            self.report(address);
        }
    }

    fn report(&self, address: IpAddr) {
        tracing::warn!(
            "{address} keeps sending forwarding headers, which are removed; if it is your load balancer, add it to `trusted_proxies`"
        );
        let membership = self.membership.clone();
        let is_active = self.is_active.clone();
        membership.update_profile(move |me| me.untrusted_proxy = Some(address));
        runtime::spawn(async move {
            sleep(QUIET_TIME).await;
            while is_active.swap(false, Relaxed) {
                sleep(QUIET_TIME).await;
            }
            membership.update_profile(|me| me.untrusted_proxy = None);
        });
    }
}
