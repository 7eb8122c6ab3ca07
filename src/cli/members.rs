//! The `ringway member` commands.
//!
//! The commands that change a member also work without `member`, as in `ringway drain n2`.

use anyhow::Result;
use http::Method;

use super::client::{self, Client};
use super::output::print_table;
use crate::config::Name;
use crate::dispatch::{MemberStatus, Unfinished};
use crate::process::print;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List the members
    List(client::Options),
    #[command(flatten)]
    MemberChange(MemberChange),
}

#[derive(clap::Subcommand)]
pub enum MemberChange {
    /// Drain a member, and wait until it has left the ring and finished its work
    #[command(after_help = "Example:\n  ringway member drain n2")]
    Drain(MemberArgs),
    /// Undrain a member, so that it can return to the ring
    #[command(after_help = "Example:\n  ringway member undrain n2")]
    Undrain(MemberArgs),
    /// Undamp a member that was kept out of the ring for flapping
    #[command(after_help = "Example:\n  ringway member undamp n2")]
    Undamp(MemberArgs),
    /// Retire a member, so that it leaves the store and the ring for good
    #[command(after_help = "Example:\n  ringway member retire n2")]
    Retire(MemberArgs),
}

#[derive(clap::Args)]
pub struct MemberArgs {
    /// The member's name
    member: Name,
    #[command(flatten)]
    client: client::Options,
}

pub async fn run(verb: Verb) -> Result<()> {
    let (verb, MemberArgs { member, client }) = match verb {
        Verb::List(options) => {
            let client = options.connect()?;
            return client.show(&client.members().await?, |members| print_members(members));
        }
        Verb::MemberChange(MemberChange::Retire(args)) => {
            return retire(&args.client.connect()?, args.member).await;
        }
        Verb::MemberChange(MemberChange::Drain(args)) => ("drain", args),
        Verb::MemberChange(MemberChange::Undrain(args)) => ("undrain", args),
        Verb::MemberChange(MemberChange::Undamp(args)) => ("undamp", args),
    };
    let client = client.connect()?;
    let status = loop {
        let status: MemberStatus = client.call(Method::POST, &format!("/v1/members/{member}/{verb}")).await?;
        let Some(Unfinished { keys, requests, batches }) = status.unfinished else { break status };
        eprintln!(
            "{member} is draining. Keys to release: {keys}. Keys with running requests: {requests}. Batches in flight: {batches}."
        );
    };
    client.show(&status, |status| {
        print(format_args!("{member} is {verb}ed. Its place in the ring: {}.", place_in_ring(status)));
    })?;
    if let Some(count) = status.keys_not_released {
        anyhow::bail!(
            "{count} keys were not released, so what the app had not saved of them is lost; the log of {member} says why"
        );
    }
    Ok(())
}

async fn retire(client: &Client, member: Name) -> Result<()> {
    client.send(Method::DELETE, &format!("/v1/members/{member}"), &()).await?;
    client.show(&serde_json::json!({ "retired": member }), |_| {
        print(format_args!("{member} is retired. If the node is still running, stop it."))
    })
}

pub fn print_members(members: &[MemberStatus]) {
    let row = |member: &MemberStatus| {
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
    };
    print_table(
        ["NAME", "STATE", "APP", "RING", "WEIGHT", "ROUTES", "GATEWAY", "PEER", "VERSION"],
        members.iter().map(row),
    );
}

fn place_in_ring(member: &MemberStatus) -> &'static str {
    match member {
        MemberStatus { in_ring: true, .. } => "in",
        MemberStatus { retired: true, .. } => "out (retired)",
        MemberStatus { stuck: true, .. } => "out (stuck)",
        MemberStatus { draining: true, .. } => "out (draining)",
        MemberStatus { damped: true, .. } => "out (damped)",
        _ => "out",
    }
}
