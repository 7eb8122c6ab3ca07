//! `ringway role …`.

use anyhow::Result;
use http::Method;
use serde_json::json;

use super::client;
use super::output::print_table;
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
    let client = options.connect()?;
    let (role, order) = match verb {
        Verb::List => return client.show(&client.roles().await?, |roles| print_roles(roles)),
        Verb::Delete { role } => {
            client.send(Method::DELETE, &format!("/v1/roles/{role}"), &()).await?;
            return client
                .show(&json!({ "deleted": role }), |_| print(format_args!("Deleted the role {role}.")));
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
        client.send(method, &format!("/v1/roles/{role}{action}"), &body).await?;
    }
    let role = client.call(Method::GET, &format!("/v1/roles/{role}")).await?;
    client.show(&role, |role| print_roles(std::slice::from_ref(role)))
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
    print_table(["ROLE", "STATE", "HOLDER", "FENCE", "INPUT", "OUTPUT", "CANDIDATES"], roles.iter().map(row));
}
