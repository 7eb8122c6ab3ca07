//! The settings that routes and outside services have in common.

use std::sync::Arc;

use crate::config::{Config, Policy};
use crate::proxy::{Failure, Outbound};
use crate::resilience::{BodyMemory, Shares};

/// How a route's requests may be retried, and which shares of memory their bodies use.
pub struct RoutePolicy {
    pub policy: Policy,
    /// Whether the app discards duplicates, which makes a request of any method safe to repeat.
    pub dedupes: bool,
    pub memory: Arc<Shares>,
}

impl RoutePolicy {
    pub fn usual(config: &Config) -> Self {
        Self::new(config.policy(None), false)
    }

    pub fn new(policy: Policy, dedupes: bool) -> Self {
        Self { policy, dedupes, memory: Arc::default() }
    }

    /// Charges the request's body to this route's share of `memory`. Up to `keep_limit` bytes of the body may be kept.
    pub async fn reserve_memory(
        &self,
        request: &Outbound,
        memory: &Arc<BodyMemory>,
        keep_limit: usize,
    ) -> Result<(), Failure> {
        if !request.body.needs_memory() {
            return Ok(());
        }
        Box::pin(request.reserve_memory(memory.account(&self.memory), keep_limit)).await
    }
}
