//! `ringway member …`. Its orders also work without the noun.

use anyhow::Result;
use http::Method;

use super::client;
use super::client::Client;
use super::output::print_table;
use crate::config::Name;
use crate::dispatch::MemberStatus;
use crate::process::print;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Show the members
    List(client::Options),
    #[command(flatten)]
    MemberChange(MemberChange),
}

#[derive(clap::Subcommand)]
pub enum MemberChange {
    /// Take a member out of the ring, letting its requests finish
    #[command(after_help = "Example:\n  ringway member drain n2")]
    Drain(Which),
    /// Put a drained member back
    #[command(after_help = "Example:\n  ringway member undrain n2")]
    Undrain(Which),
    /// Put back a member that was damped for flapping
    #[command(after_help = "Example:\n  ringway member undamp n2")]
    Undamp(Which),
    /// Take a member out of the store and the ring for good
    #[command(after_help = "Example:\n  ringway member retire n2")]
    Retire(Which),
}

#[derive(clap::Args)]
pub struct Which {
    /// The member's name
    member: Name,
    #[command(flatten)]
    client: client::Options,
}

pub async fn run(verb: Verb) -> Result<()> {
    let (verb, Which { member, client }) = match verb {
        Verb::List(options) => {
            let client = options.connect()?;
            return client.show(&client.members().await?, |members| print_members(members));
        }
        Verb::MemberChange(MemberChange::Retire(which)) => {
            return retire(&which.client.connect()?, which.member).await;
        }
        Verb::MemberChange(MemberChange::Drain(which)) => ("drain", which),
        Verb::MemberChange(MemberChange::Undrain(which)) => ("undrain", which),
        Verb::MemberChange(MemberChange::Undamp(which)) => ("undamp", which),
    };
    let client = client.connect()?;
    client.show(&client.call(Method::POST, &format!("/v1/members/{member}/{verb}")).await?, |status| {
        print(format_args!("{member} is {verb}ed. Its place in the ring: {}.", place_in_ring(status)));
    })
}

async fn retire(client: &Client, member: Name) -> Result<()> {
    client.send(Method::DELETE, &format!("/v1/members/{member}"), &()).await?;
    client.show(&serde_json::json!({ "retired": member }), |_| {
        print(format_args!("{member} is retired. If it still runs, stop it."))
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
