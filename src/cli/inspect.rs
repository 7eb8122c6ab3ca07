//! `status`, `lookup` and `events`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::json;

use super::client::{self, Client};
use crate::api::{Cluster, Owners};
use crate::dispatch::MemberStatus;
use crate::process::print;
use crate::resilience::BreakerState;

#[derive(clap::Args)]
pub struct Lookup {
    /// The key, as plain bytes with nothing encoded
    key: OsString,
    /// How many members to name: the owner, then those that would inherit the key
    #[arg(short, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    n: u32,
    #[command(flatten)]
    client: client::Options,
}

pub async fn lookup(options: Lookup) -> Result<()> {
    let key = percent_encode(options.key.as_bytes(), NON_ALPHANUMERIC);
    let target = format!("/v1/owners?key={key}&n={}", options.n);
    let found: Owners = Client::new(&options.client.api)?.call(Method::GET, &target).await?;
    ensure!(!found.owners.is_empty(), "the key has no owner, since no member has a healthy app");
    print(if options.client.json { serde_json::to_string_pretty(&found)? } else { found.owners.join("\n") });
    Ok(())
}

/// Prints a line for each event, until the node stops or the reader goes away.
pub async fn events(options: client::Options) -> Result<()> {
    let mut stream = Client::new(&options.api)?.send(Method::GET, "/v1/events", None).await?;
    let (mut unread, mut kind) = (Vec::new(), String::new());
    while let Some(bytes) = stream.chunk().await.context("the node went away")? {
        unread.extend(bytes);
        while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            let line = String::from_utf8(unread.drain(..=end).collect())?;
            match line.trim_end().split_once(": ") {
                Some(("event", name)) => kind = name.into(),
                Some(("data", data)) => {
                    let line = if options.json {
                        format!(r#"{{"event":"{kind}","data":{data}}}"#)
                    } else {
                        format!("{kind:16} {data}")
                    };
                    if writeln!(std::io::stdout(), "{line}").is_err() {
                        return Ok(());
                    }
                }
                _ => {}
            }
        }
    }
    Ok(())
}

pub async fn status(options: client::Options) -> Result<()> {
    let client = Client::new(&options.api)?;
    let (cluster, members, breakers) = tokio::try_join!(
        client.call::<Cluster>(Method::GET, "/v1/cluster"),
        client.members(),
        client.breakers()
    )?;
    let roles = if cluster.store.available { client.roles().await.unwrap_or_default() } else { Vec::new() };
    if options.json {
        print(format_args!(
            "{:#}",
            json!({ "cluster": cluster, "members": members, "breakers": breakers, "roles": roles })
        ));
        return Ok(());
    }
    let Cluster { name, node, ring_checksum, live_members, ring_members, store } = cluster;
    print(format_args!(
        "Cluster {name}, as {node} sees it: {live_members} live, {ring_members} in ring {ring_checksum}\n"
    ));
    let heading =
        ["NAME", "STATE", "APP", "RING", "WEIGHT", "ROUTES", "GATEWAY", "PEER", "VERSION"].map(String::from);
    print_table(&[heading].into_iter().chain(members.iter().map(row)).collect::<Vec<_>>());
    match &store.leader {
        Some(leader) => {
            print(format_args!("\nThe store is led by {leader}. Voters: {}.", store.voters.join(", ")))
        }
        None => print("\nThe store is unavailable, so roles and leader routes are too."),
    }
    if let Some(problem) = &store.problem {
        print(format_args!("Note: {problem}."));
    }
    if !roles.is_empty() {
        print("");
        super::roles::print_roles(&roles);
    }
    if ring_members == 0 {
        print("\nNo member is in the ring, so every request gets 503. Check --app, and that the app runs.");
    }
    let own_routes = members.iter().find(|member| member.name == node).map(|me| &me.routes_checksum);
    let differing =
        members.iter().filter(|member| member.state.is_live() && Some(&member.routes_checksum) != own_routes);
    let differing: Vec<_> = differing.map(|member| member.name.as_str()).collect();
    if !differing.is_empty() {
        print(format_args!(
            "\nRoutes differ from {node}'s on {}. Give every node the same config, and send SIGHUP.",
            differing.join(", ")
        ));
    }
    for breaker in breakers.iter().filter(|breaker| breaker.state != BreakerState::Closed) {
        let extent = if breaker.partial { " for some keys or paths" } else { "" };
        print(format_args!(
            "\n{node}'s breaker for the {} {} is {}{extent}.",
            breaker.kind, breaker.name, breaker.state
        ));
    }
    Ok(())
}

pub fn place_in_ring(member: &MemberStatus) -> &'static str {
    match member {
        MemberStatus { in_ring: true, .. } => "in",
        MemberStatus { draining: true, .. } => "out (draining)",
        MemberStatus { damped: true, .. } => "out (damped)",
        _ => "out",
    }
}

fn row(member: &MemberStatus) -> [String; 9] {
    [
        member.name.clone(),
        member.state.to_string(),
        if member.state.is_live() { member.app.to_string() } else { "-".into() },
        place_in_ring(member).into(),
        member.weight.to_string(),
        member.routes_checksum.clone(),
        member.gateway_address.to_string(),
        member.peer_address.to_string(),
        member.version.clone(),
    ]
}

pub fn print_table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) {
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    for row in rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        print(line.trim_end());
    }
}
