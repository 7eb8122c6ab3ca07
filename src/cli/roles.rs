//! The `ringway role` commands.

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
struct RoleArgs {
    /// The role's name
    #[arg(default_value = PRIMARY)]
    role: Name,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the roles
    List,
    /// Show one role
    Show(RoleArgs),
    /// Create a role
    Create {
        /// The role's name
        role: Name,
    },
    /// Delete a role that was created with `create`
    Delete {
        /// The role's name
        role: Name,
    },
    /// Transfer a role to another member, once the leader's requests and commands have ended
    Transfer {
        #[command(flatten)]
        args: RoleArgs,
        /// The member that should lead the role
        #[arg(long, value_name = "MEMBER")]
        to: Name,
    },
    /// Make a role's leader resign
    Resign(RoleArgs),
    /// Stop a role, so that it has no leader during maintenance
    Stop(RoleArgs),
    /// Start a stopped role, so that it can have a leader again
    Start(RoleArgs),
    /// Set the gates of a role's standbys, overriding the config
    Gates {
        #[command(flatten)]
        args: RoleArgs,
        /// Whether standbys get a copy of each request to the role's routes
        #[arg(long)]
        input: Gate,
        /// Whether a standby's calls that carry the Ringway-Role header go through or are dropped
        #[arg(long)]
        output: Gate,
    },
}

pub async fn run(RoleCommand { verb, client: options }: RoleCommand) -> Result<()> {
    let client = options.connect()?;
    let (role, change) = match verb {
        Verb::List => return client.show(&client.roles().await?, |roles| print_roles(roles)),
        Verb::Delete { role } => {
            client.send(Method::DELETE, &format!("/v1/roles/{role}"), &()).await?;
            return client
                .show(&json!({ "deleted": role }), |_| print(format_args!("Deleted the role {role}.")));
        }
        Verb::Show(RoleArgs { role }) => (role, None),
        Verb::Create { role } => (role, Some((Method::PUT, "", json!({})))),
        Verb::Transfer { args, to } => (args.role, Some((Method::POST, "/transfer", json!({ "to": to })))),
        Verb::Resign(RoleArgs { role }) => (role, Some((Method::POST, "/resign", json!({})))),
        Verb::Stop(RoleArgs { role }) => (role, Some((Method::PUT, "", json!({ "stopped": true })))),
        Verb::Start(RoleArgs { role }) => (role, Some((Method::PUT, "", json!({ "stopped": false })))),
        Verb::Gates { args, input, output } => {
            (args.role, Some((Method::PUT, "/gates", json!({ "input": input, "output": output }))))
        }
    };
    if let Some((method, action, body)) = change {
        client.send(method, &format!("/v1/roles/{role}{action}"), &body).await?;
    }
    let role = client.call(Method::GET, &format!("/v1/roles/{role}")).await?;
    client.show(&role, |role| print_roles(std::slice::from_ref(role)))
}

pub fn print_roles(roles: &[RoleStatus]) {
    let row = |role: &RoleStatus| {
        let holder = role.holder.clone().unwrap_or_else(|| "-".into());
        let input = role.gates.input.to_string();
        let output = role.gates.output.to_string();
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
