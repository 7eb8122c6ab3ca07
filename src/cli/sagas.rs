//! The `ringway saga` commands.

use anyhow::{Result, ensure};
use http::Method;
use serde_json::json;

use super::client::{self, Client, parameter, percent_encoded};
use super::output::{or_dash, print_table, printable, read_json};
use crate::process::print;
use crate::saga::{SagaState, SagaStatus};
use crate::units::Span;

#[derive(clap::Args)]
pub struct SagaCommand {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    client: client::Options,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the sagas
    List {
        /// List only the sagas in this state
        #[arg(long)]
        state: Option<SagaState>,
        /// The maximum number of sagas to list
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Show a saga and each of its steps
    Show(SagaArgs),
    /// Start a saga
    #[command(after_help = "Example:\n  ringway saga start order-17 @plan.json --wait 30s")]
    Start {
        #[command(flatten)]
        args: SagaArgs,
        /// The saga's plan as JSON. Use @FILE to read a file, or - to read standard input
        plan: String,
    },
    /// Cancel a running saga, and compensate its steps
    Cancel(SagaArgs),
    /// Resume a saga that is stuck, or was restored from a backup
    Resume {
        #[command(flatten)]
        args: SagaArgs,
        /// Skip the stuck compensation instead of retrying it
        #[arg(long)]
        skip: bool,
    },
    /// Resume every saga that was restored from a backup
    ResumeRestored,
}

#[derive(clap::Args)]
struct SagaArgs {
    /// The saga's id
    id: String,
    /// Wait up to this long for the saga to end, and fail if it has not ended. `start` also fails unless the saga is
    /// completed, and `cancel` fails unless the saga is compensated
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
}

pub async fn run(SagaCommand { verb, client }: SagaCommand) -> Result<()> {
    let client = client.connect()?;
    let target = |args: &SagaArgs, action: &str| {
        format!("/v1/sagas/{}{action}?{}", percent_encoded(&args.id), parameter("wait", args.wait))
    };
    // `goal` is the state in which the saga must end. With `None`, either final state will do.
    let (saga, args, goal): (SagaStatus, _, _) = match verb {
        Verb::List { state, limit } => {
            return client.show(&client.sagas(state, limit).await?, |sagas| print_sagas(sagas));
        }
        Verb::ResumeRestored => return resume_restored(&client).await,
        Verb::Show(args) => {
            (client.call_without_timeout(Method::GET, &target(&args, ""), &()).await?, args, None)
        }
        Verb::Start { args, plan } => (
            client.call_without_timeout(Method::PUT, &target(&args, ""), &read_json(&plan)?).await?,
            args,
            Some(SagaState::Completed),
        ),
        Verb::Cancel(args) => (
            client.call_without_timeout(Method::POST, &target(&args, "/cancel"), &()).await?,
            args,
            Some(SagaState::Compensated),
        ),
        Verb::Resume { args, skip } => (
            client
                .call_without_timeout(Method::POST, &target(&args, "/resume"), &json!({ "skip": skip }))
                .await?,
            args,
            None,
        ),
    };
    client.show(&saga, describe)?;
    let has_ended = matches!(saga.state, SagaState::Completed | SagaState::Compensated);
    let has_reached_goal = goal.map_or(has_ended, |goal| goal == saga.state);
    ensure!(args.wait.is_none() || has_reached_goal, "the saga is {}", saga.state);
    Ok(())
}

async fn resume_restored(client: &Client) -> Result<()> {
    let mut count = 0;
    for state in [SagaState::Running, SagaState::Compensating] {
        for saga in client.sagas(Some(state), usize::MAX).await?.iter().filter(|saga| saga.paused) {
            client
                .send(Method::POST, &format!("/v1/sagas/{}/resume", percent_encoded(&saga.id)), &())
                .await?;
            count += 1;
            if count % 1000 == 0 {
                eprintln!("Sagas resumed so far: {count}.");
            }
        }
    }
    client.show(&json!({ "resumed": count }), |_| print(format_args!("Sagas resumed: {count}.")))
}

fn print_sagas(sagas: &[SagaStatus]) {
    let row = |saga: &SagaStatus| {
        let state = format!("{}{}", saga.state, if saga.paused { " (paused)" } else { "" });
        [
            saga.id.clone(),
            state,
            saga.started.to_string(),
            or_dash(saga.finished),
            or_dash(saga.reason.as_ref()),
        ]
    };
    print_table(["SAGA", "STATE", "STARTED", "FINISHED", "REASON"], sagas.iter().map(row));
}

fn describe(saga: &SagaStatus) {
    print_sagas(std::slice::from_ref(saga));
    print("");
    let rows = saga.steps.iter().map(|step| {
        [
            step.name.clone(),
            step.state.to_string(),
            step.attempts.to_string(),
            step.compensation_attempts.to_string(),
            step.output.to_string(),
        ]
    });
    print_table(["STEP", "STATE", "ATTEMPTS", "UNDO ATTEMPTS", "OUTPUT"], rows);
    for step in &saga.steps {
        for (call, errors) in [("action", &step.errors), ("compensation", &step.compensation_errors)] {
            errors
                .iter()
                .for_each(|error| print(printable(&format!("The {call} of {} failed: {error}", step.name))));
        }
    }
}
