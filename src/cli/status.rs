//! `ringway status`: the cluster, and in plain words what is wrong with it and what to do.

use anyhow::Result;
use http::Method;
use serde::Serialize;

use super::client;
use super::members::print_members;
use super::output::plain;
use super::queues::print_queues;
use super::roles::print_roles;
use crate::api::Cluster;
use crate::dispatch::{BreakerStatus, MemberStatus};
use crate::gossip;
use crate::gossip::AppHealth;
use crate::idempotency::UsageStatus;
use crate::process::print;
use crate::queue::{HoldKind, QueueStatus};
use crate::resilience::BreakerState;
use crate::role::{RoleState, RoleStatus};
use crate::saga;
use crate::saga::SagaStatus;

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
            "Cluster {name}, as {node} sees it: {live_members} live, {ring_members} in ring {ring_checksum}\n"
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
        print(if self.problems.is_empty() { "\nNothing is wrong." } else { "\nTo look at:" });
        self.problems.iter().for_each(|problem| print(format_args!("- {}", plain(problem))));
    }

    fn cluster_problems(&self) -> Vec<String> {
        let (Cluster { node, store, .. }, mut problems) = (&self.cluster, Vec::new());
        problems.extend(store.problem.iter().map(|problem| match store.available {
            true => format!("The store works, but {problem}."),
            false => format!("The store is unavailable, so only sticky routes work: {problem}."),
        }));
        if self.cluster.ring_members == 0 {
            problems.push(
                "No member is in the ring, so every request gets 503. Check --app, and that the app runs."
                    .into(),
            );
        }
        for member @ MemberStatus { name, .. } in &self.members {
            problems.push(match member.state {
                gossip::State::Faulty => format!("{name} does not answer. Start it, or if it is gone for good: ringway member retire {name}"),
                gossip::State::Left => continue,
                _ if member.stuck => format!("{name} has a stuck thread, so its keys and roles have moved. See that node's log, and restart it."),
                _ if member.retired => format!("{name} is retired. Stop it, or to bring it back: ringway member undrain {name}"),
                _ if member.app == AppHealth::Unhealthy && let Some(error) = &member.app_error => format!("The app beside {name} fails its health check, so its keys have moved: {error}."),
                _ if member.app == AppHealth::Unhealthy => format!("The app beside {name} answers nothing, so its keys have moved. See that node's log."),
                _ if member.damped => format!("{name} is kept out of the ring for flapping. Once it is mended: ringway member undamp {name}"),
                _ if member.draining => format!("{name} is draining. To put it back: ringway member undrain {name}"),
                _ if let Some(error) = &member.app_error => format!("The app has accepted none of the calls that {name} itself makes: {error}."),
                _ => continue,
            });
        }
        let live = self.members.iter().filter(|member| member.state.is_live());
        if let Some(address) = live.filter_map(|member| member.untrusted_proxy).next() {
            problems.push(format!("{address} keeps sending forwarding headers, which are removed. If it is your load balancer, add it to trusted_proxies."));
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
                "Routes differ from {node}'s on {}. Give every node the same config, and send SIGHUP.",
                differing.join(", ")
            ));
        }
        problems.extend(self.breakers.iter().filter(|breaker| breaker.state != BreakerState::Closed).map(
            |breaker| {
                let extent = if breaker.partial { " for some keys or paths" } else { "" };
                format!(
                    "{node}'s breaker for the {} {} is {}{extent}. It closes once calls succeed.",
                    breaker.kind, breaker.name, breaker.state
                )
            },
        ));
        problems
    }

    fn work_problems(&self) -> Vec<String> {
        let vacant = self.roles.iter().filter(|role| role.state == RoleState::Vacant);
        let mut problems: Vec<_> = vacant
            .map(|role| {
                format!("The role {} has no candidate. It needs a member with a healthy app.", role.name)
            })
            .collect();
        for queue @ QueueStatus { name, depth, .. } in &self.queues {
            for hold in &queue.holds {
                let since = hold.since;
                problems.push(match (hold.kind, &hold.node) {
                    (HoldKind::Cluster, _) => format!("The queue {name} has been paused since {since}, and holds {depth}. To go on: ringway queue resume {name}"),
                    (HoldKind::Node, Some(node)) => format!("The queue {name} has been held on {node} since {since}. To go on: ringway queue resume {name} --node {node}"),
                    (HoldKind::Readiness, Some(node)) => format!("The queue {name} has waited since {since} for the app on {node} to answer 200 at its ready_path."),
                    _ => continue,
                });
            }
            if let Some(error) = queue.last_error.as_ref().filter(|_| *depth > 0) {
                problems.push(format!("The queue {name}'s last delivery failed: {error}. To see what waits: ringway queue show {name}"));
            }
            if queue.dead_letters > 0 {
                problems.push(format!(
                    "The queue {name} has dead letters: {}. To see them: ringway queue dead-letters {name}",
                    queue.dead_letters
                ));
            }
            if queue.bytes > queue.settings.max_bytes / 10 * 9 {
                problems.push(format!("The queue {name} is nearly full, and will refuse events. Let it drain, or raise its max_bytes."));
            }
        }
        for usage @ UsageStatus { route, .. } in &self.idempotency {
            if usage.is_refusing_keys {
                problems.push(format!("The route {route} refuses new idempotency keys. Raise its max_keys, shorten its expiry or free disk space. To see its usage: ringway idempotency list"));
            } else if usage.is_dropping_replies {
                problems.push(format!("The route {route} has no room for replies, so repeats get 410. Raise its max_bytes, shorten its expiry or free disk space. To see its usage: ringway idempotency list"));
            }
        }
        let stuck = |saga: &SagaStatus| {
            format!(
                "The saga {:?} is stuck half undone. See why with `ringway saga show`, and then use `ringway saga resume`.",
                saga.id
            )
        };
        problems.extend(self.stuck_sagas.iter().map(stuck));
        problems
    }
}
