//! `ringway status`, which shows the cluster, and says in plain words what is wrong and how to fix it.

use anyhow::Result;
use http::Method;
use serde::Serialize;

use super::client;
use super::members::print_members;
use super::output::printable;
use super::queues::print_queues;
use super::roles::print_roles;
use crate::api::Cluster;
use crate::dispatch::{BreakerStatus, MemberStatus};
use crate::gossip::{self, AppHealth};
use crate::idempotency::UsageStatus;
use crate::process::print;
use crate::queue::{HoldKind, QueueStatus};
use crate::resilience::BreakerState;
use crate::role::{RoleState, RoleStatus};
use crate::saga::{self, SagaStatus};

#[derive(Serialize)]
struct Status {
    cluster: Cluster,
    members: Vec<MemberStatus>,
    breakers: Vec<BreakerStatus>,
    roles: Vec<RoleStatus>,
    queues: Vec<QueueStatus>,
    stuck_sagas: Vec<SagaStatus>,
    idempotency: Vec<UsageStatus>,
    problems: Vec<String>,
}

pub async fn run(options: client::Options) -> Result<()> {
    let client = options.connect()?;
    let (cluster, members, breakers) = tokio::try_join!(
        client.call::<Cluster>(Method::GET, "/v1/cluster"),
        client.members(),
        client.breakers()
    )?;
    let stored = async {
        tokio::try_join!(
            client.roles(),
            client.queues(),
            client.sagas(Some(saga::SagaState::Stuck), 10),
            client.idempotency_usage()
        )
    };
    let (roles, queues, stuck_sagas, idempotency) =
        if cluster.store.available { stored.await.unwrap_or_default() } else { Default::default() };
    let mut status =
        Status { cluster, members, breakers, roles, queues, stuck_sagas, idempotency, problems: Vec::new() };
    status.problems = [status.cluster_problems(), status.work_problems()].concat();
    client.show(&status, Status::print)
}

impl Status {
    fn print(&self) {
        let Cluster { name, node, ring_checksum, live_members, ring_members, store } = &self.cluster;
        print(format_args!(
            "Cluster {name}, as {node} sees it: {live_members} live, {ring_members} in the ring (checksum {ring_checksum})\n"
        ));
        print_members(&self.members);
        if let Some(leader) = &store.leader {
            print(format_args!("\nThe store is led by {leader}. Voters: {}.", store.voters.join(", ")));
        }
        if !self.roles.is_empty() {
            print("");
            print_roles(&self.roles);
        }
        if !self.queues.is_empty() {
            print("");
            print_queues(&self.queues);
        }
        print(if self.problems.is_empty() {
            "\nNothing is wrong."
        } else {
            "\nThese problems need attention:"
        });
        self.problems.iter().for_each(|problem| print(format_args!("- {}", printable(problem))));
    }

    /// Describes the problems with the store, the members, their configs and the breakers.
    fn cluster_problems(&self) -> Vec<String> {
        let Cluster { node, store, .. } = &self.cluster;
        let mut problems = Vec::new();
        problems.extend(store.problem.iter().map(|problem| match store.available {
            true => format!("The store works, but {problem}."),
            false => format!("The store is unavailable, so only sticky routes work: {problem}."),
        }));
        if self.cluster.ring_members == 0 {
            problems.push(
                "No member is in the ring, so every request gets 503. Check that --app is correct and the app is running."
                    .into(),
            );
        }
        for member @ MemberStatus { name, .. } in &self.members {
            problems.push(match member.state {
                gossip::State::Faulty => format!("{name} does not answer. Start the node again. If the node is gone for good, run: ringway member retire {name}"),
                gossip::State::Left => continue,
                _ if member.stuck => format!("{name} has a stuck thread, so its keys and roles have moved. Read the log of {name}, and restart the node."),
                _ if member.retired => format!("{name} is retired. You can stop the node. To bring the member back instead, run: ringway member undrain {name}"),
                _ if member.app == AppHealth::Unhealthy && let Some(error) = &member.app_error => format!("The app beside {name} fails its health check, so the member's keys have moved: {error}."),
                _ if member.app == AppHealth::Unhealthy => format!("The app beside {name} does not answer, so the member's keys have moved. Read the log of {name}."),
                _ if member.damped => format!("{name} is kept out of the ring because it was flapping. After you fix the cause, run: ringway member undamp {name}"),
                _ if member.draining => format!("{name} is draining. To return the member to the ring, run: ringway member undrain {name}"),
                _ if let Some(error) = &member.app_error => format!("The app beside {name} has accepted none of Ringway's own calls: {error}."),
                _ => continue,
            });
        }
        let live = self.members.iter().filter(|member| member.state.is_live());
        if let Some(address) = live.filter_map(|member| member.untrusted_proxy).next() {
            problems.push(format!("{address} keeps sending forwarding headers, which Ringway removes. If this address is your load balancer, add the address to trusted_proxies."));
        }
        let own_routes =
            self.members.iter().find(|member| member.name == *node).map(|me| &me.routes_checksum);
        let differing = self
            .members
            .iter()
            .filter(|member| member.state.is_live() && Some(&member.routes_checksum) != own_routes);
        let differing: Vec<_> = differing.map(|member| member.name.as_str()).collect();
        if !differing.is_empty() {
            problems.push(format!(
                "Routes differ from {node}'s on {}. Give every node the same config, and send each node SIGHUP.",
                differing.join(", ")
            ));
        }
        problems.extend(self.breakers.iter().filter(|breaker| breaker.state != BreakerState::Closed).map(
            |breaker| {
                let extent = if breaker.partial { " for some keys or paths" } else { "" };
                format!(
                    "{node}'s breaker for the {} {} is {}{extent}. The breaker closes once calls succeed.",
                    breaker.kind, breaker.name, breaker.state
                )
            },
        ));
        problems
    }

    /// Describes the problems with roles, queues, idempotency keys and sagas.
    fn work_problems(&self) -> Vec<String> {
        let vacant = self.roles.iter().filter(|role| role.state == RoleState::Vacant);
        let mut problems: Vec<_> = vacant
            .map(|role| {
                format!(
                    "The role {} has no candidate. A candidate must be a member with a healthy app.",
                    role.name
                )
            })
            .collect();
        for queue @ QueueStatus { name, depth, .. } in &self.queues {
            for hold in &queue.holds {
                let since = hold.since;
                problems.push(match (hold.kind, &hold.node) {
                    (HoldKind::Cluster, _) => format!("The queue {name} has been paused since {since}, and its depth is {depth}. To resume the queue, run: ringway queue resume {name}"),
                    (HoldKind::Node, Some(node)) => format!("The queue {name} has been paused on {node} since {since}. To resume the queue there, run: ringway queue resume {name} --node {node}"),
                    (HoldKind::Readiness, Some(node)) => format!("The queue {name} has waited since {since} for the app on {node} to answer 200 at the queue's ready_path."),
                    _ => continue,
                });
            }
            if let Some(error) = queue.last_error.as_ref().filter(|_| *depth > 0) {
                problems.push(format!("The last delivery from the queue {name} failed: {error}. To see the event at its head, run: ringway queue show {name}"));
            }
            if queue.dead_letters > 0 {
                problems.push(format!(
                    "The queue {name} has dead letters: {}. To list them, run: ringway queue dead-letters {name}",
                    queue.dead_letters
                ));
            }
            if queue.bytes > queue.settings.max_bytes / 10 * 9 {
                problems.push(format!("The queue {name} is nearly full, and will refuse events once it is full. Wait for its events to be delivered, or raise its max_bytes."));
            }
        }
        for usage @ UsageStatus { route, .. } in &self.idempotency {
            if usage.is_refusing_keys {
                problems.push(format!("The route {route} refuses new idempotency keys. Raise its max_keys, shorten its expiry or free disk space. To see the route's usage, run: ringway idempotency list"));
            } else if usage.is_dropping_replies {
                problems.push(format!("The route {route} has no room to store replies, so repeated requests get 410. Raise its max_bytes, shorten its expiry or free disk space. To see the route's usage, run: ringway idempotency list"));
            }
        }
        let stuck = |saga: &SagaStatus| {
            format!(
                "The saga {:?} is stuck, because a compensation failed. Find the cause with `ringway saga show`, and then run `ringway saga resume`.",
                saga.id
            )
        };
        problems.extend(self.stuck_sagas.iter().map(stuck));
        problems
    }
}
