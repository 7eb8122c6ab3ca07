//! The check on the fences that apps see for one actor or role.

use std::collections::BTreeMap;

use crate::app::Visit;
use crate::trace::{ONE_AT_A_TIME, check};

/// The node that sent each fence.
#[derive(Default)]
pub struct Grants(BTreeMap<u64, String>);

impl Grants {
    /// Checks that the fence has not fallen and belongs to one node. Returns whether the grant has moved to another node.
    pub fn check(&mut self, subject: &str, visit: &Visit) -> bool {
        let (fence, node) = (visit.fence(), &visit.host.name);
        let latest = self.0.last_key_value().map(|(fence, node)| (*fence, node.clone()));
        check!(ONE_AT_A_TIME, (1..1 << 53).contains(&fence), "{node} sent {subject} the fence {fence}");
        check!(
            ONE_AT_A_TIME,
            visit.host.has_recent_lease() || visit.may_be_late,
            "{node} served {subject} with no lease"
        );
        let holder = self.0.entry(fence).or_insert_with(|| node.clone());
        check!(ONE_AT_A_TIME, holder == node, "{holder} and {node} both sent {subject} the fence {fence}");
        let Some((highest, earlier)) = latest else { return false };
        let is_in_order = fence >= highest || visit.may_be_late;
        check!(
            ONE_AT_A_TIME,
            is_in_order,
            "{node} sent {subject} the fence {fence} after {earlier} had sent {highest}"
        );
        earlier != *node
    }
}
