//! `ringway role …`.

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};

use super::client::{self, Client};
use super::inspect::print_table;
use crate::config::{Gate, Name, PRIMARY};
use crate::process::print;
use crate::role::RoleStatus;

#[derive(clap::Args)]
pub struct RoleCommand {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    client: client::Options,
}

#[derive(clap::Args)]
struct Which {
    #[arg(default_value = PRIMARY)]
    role: Name,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show every role
    List,
    /// Show one role
    Show(Which),
    /// Declare a role
    Create { role: Name },
    /// Delete a role that was declared with `create`
    Delete { role: Name },
    /// Hand a role to another member, once the leader's requests and commands have ended
    Transfer {
        #[command(flatten)]
        which: Which,
        #[arg(long, value_name = "MEMBER")]
        to: Name,
    },
    /// Have the leader give up a role
    Resign(Which),
    /// Leave a role with no leader, for maintenance
    Stop(Which),
    /// Let a stopped role have a leader again
    Start(Which),
    /// Set what a role's standbys take in and let out
    Gates {
        #[command(flatten)]
        which: Which,
        #[arg(long)]
        input: Gate,
        #[arg(long)]
        output: Gate,
    },
}

pub async fn run(RoleCommand { verb, client: options }: RoleCommand) -> Result<()> {
    let client = Client::new(&options.api)?;
    let (role, order) = match verb {
        Verb::List => {
            let roles = client.roles().await?;
            if options.json {
                print(serde_json::to_string_pretty(&roles)?)
            } else {
                print_roles(&roles)
            }
            return Ok(());
        }
        Verb::Delete { role } => {
            client.send(Method::DELETE, &format!("/v1/roles/{role}"), None).await?;
            print(if options.json {
                json!({ "deleted": role }).to_string()
            } else {
                format!("Deleted the role {role}.")
            });
            return Ok(());
        }
        Verb::Show(Which { role }) => (role, None),
        Verb::Create { role } => (role, Some((Method::PUT, "", json!({})))),
        Verb::Transfer { which, to } => (which.role, Some((Method::POST, "/transfer", json!({ "to": to })))),
        Verb::Resign(Which { role }) => (role, Some((Method::POST, "/resign", json!({})))),
        Verb::Stop(Which { role }) => (role, Some((Method::PUT, "", json!({ "stopped": true })))),
        Verb::Start(Which { role }) => (role, Some((Method::PUT, "", json!({ "stopped": false })))),
        Verb::Gates { which, input, output } => {
            (which.role, Some((Method::PUT, "/gates", json!({ "input": input, "output": output }))))
        }
    };
    if let Some((method, action, body)) = order {
        client.send(method, &format!("/v1/roles/{role}{action}"), Some::<Value>(body)).await?;
    }
    let role: RoleStatus = client.call(Method::GET, &format!("/v1/roles/{role}")).await?;
    if options.json {
        print(serde_json::to_string_pretty(&role)?)
    } else {
        print_roles(&[role])
    }
    Ok(())
}

pub fn print_roles(roles: &[RoleStatus]) {
    let row = |role: &RoleStatus| {
        let holder = role.holder.clone().unwrap_or_else(|| "-".into());
        let (input, output) = (role.gates.input.to_string(), role.gates.output.to_string());
        [
            role.name.clone(),
            role.state.to_string(),
            holder,
            role.fence.to_string(),
            input,
            output,
            role.candidates.join(","),
        ]
    };
    let heading = ["ROLE", "STATE", "HOLDER", "FENCE", "INPUT", "OUTPUT", "CANDIDATES"].map(String::from);
    print_table(&[heading].into_iter().chain(roles.iter().map(row)).collect::<Vec<_>>());
}
