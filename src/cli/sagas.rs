//! `ringway saga …`.

use anyhow::{Result, ensure};
use http::Method;
use serde_json::json;

use super::client;
use super::client::{Client, escaped, parameter};
use super::output::{or_dash, plain, print_table, read_json};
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
    /// Show sagas
    List {
        #[arg(long)]
        state: Option<SagaState>,
        /// The most to show
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Show a saga step by step
    Show(Which),
    /// Start a saga
    #[command(after_help = "Example:\n  ringway saga start order-17 @plan.json --wait 30s")]
    Start {
        #[command(flatten)]
        which: Which,
        /// JSON, or @FILE, or - for standard input
        plan: String,
    },
    /// Have a running saga compensated
    Cancel(Which),
    /// Retry a stuck saga's compensation, or let a restored saga go on
    Resume {
        #[command(flatten)]
        which: Which,
        /// Pass over the compensation that is stuck
        #[arg(long)]
        skip: bool,
    },
    /// Let every saga that was restored from a backup go on
    ResumeRestored,
}

#[derive(clap::Args)]
struct Which {
    id: String,
    /// Wait this long for it to end, and fail unless it ends as asked
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
}

pub async fn run(SagaCommand { verb, client }: SagaCommand) -> Result<()> {
    let client = client.connect()?;
    let at = |which: &Which, action: &str| {
        format!("/v1/sagas/{}{action}?{}", escaped(&which.id), parameter("wait", which.wait))
    };
    let (saga, which, goal): (SagaStatus, _, _) = match verb {
        Verb::List { state, limit } => {
            return client.show(&client.sagas(state, limit).await?, |sagas| print_sagas(sagas));
        }
        Verb::ResumeRestored => return resume_restored(&client).await,
        Verb::Show(which) => (client.order(Method::GET, &at(&which, ""), &()).await?, which, None),
        Verb::Start { which, plan } => (
            client.order(Method::PUT, &at(&which, ""), &read_json(&plan)?).await?,
            which,
            Some(SagaState::Completed),
        ),
        Verb::Cancel(which) => (
            client.order(Method::POST, &at(&which, "/cancel"), &()).await?,
            which,
            Some(SagaState::Compensated),
        ),
        Verb::Resume { which, skip } => {
            (client.order(Method::POST, &at(&which, "/resume"), &json!({ "skip": skip })).await?, which, None)
        }
    };
    client.show(&saga, describe)?;
    ensure!(
        which.wait.is_none()
            || goal.map_or(matches!(saga.state, SagaState::Completed | SagaState::Compensated), |goal| goal
                == saga.state),
        "the saga is {}",
        saga.state
    );
    Ok(())
}

async fn resume_restored(client: &Client) -> Result<()> {
    let mut count = 0;
    for state in [SagaState::Running, SagaState::Compensating] {
        for saga in client.sagas(Some(state), usize::MAX).await?.iter().filter(|saga| saga.paused) {
            client.send(Method::POST, &format!("/v1/sagas/{}/resume", escaped(&saga.id)), &()).await?;
            count += 1;
            if count % 1000 == 0 {
                eprintln!("{count} so far");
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
                .for_each(|error| print(plain(&format!("The {call} of {} failed: {error}", step.name))));
        }
    }
}
