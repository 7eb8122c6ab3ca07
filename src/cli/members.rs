//! `drain`, `undrain`, `undamp` and `retire`.

use anyhow::Result;
use http::Method;

use super::client::{self, Client};
use crate::config::Name;
use crate::dispatch::MemberStatus;
use crate::process::print;

#[derive(clap::Args)]
pub struct Order {
    /// The member's name
    member: Name,
    #[command(flatten)]
    client: client::Options,
}

pub async fn order(verb: &str, options: Order) -> Result<()> {
    let target = format!("/v1/members/{}/{verb}", options.member);
    let member: MemberStatus = Client::new(&options.client.api)?.call(Method::POST, &target).await?;
    if options.client.json {
        print(serde_json::to_string_pretty(&member)?);
    } else {
        print(format_args!(
            "{} is {verb}ed. Its place in the ring: {}.",
            member.name,
            super::inspect::place_in_ring(&member)
        ));
    }
    Ok(())
}

pub async fn retire(Order { member, client }: Order) -> Result<()> {
    Client::new(&client.api)?.send(Method::DELETE, &format!("/v1/members/{member}"), None).await?;
    let done = format!("{member} is retired. If it still runs, stop it.");
    print(if client.json { serde_json::json!({ "retired": member }).to_string() } else { done });
    Ok(())
}
