//! The command line: parses the arguments, runs a command, and turns the result into an exit code.

mod backup;
mod client;
mod dev;
mod inspect;
mod keys;
mod members;
mod output;
mod queues;
mod roles;
mod sagas;
mod status;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::{Config, Flags};
use crate::dispatch::Plan;
use crate::problem::{Code, Problem};
use crate::process::{self, print};
use crate::{node, proxy, telemetry};

/// Ringway turns the instances of an ordinary HTTP app into a sharded, highly available cluster.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
To try Ringway on this machine, run: ringway dev

Exit codes:
  0  The command succeeded.
  1  The command failed or was refused.
  2  The arguments are not valid.
  3  The member, queue or other resource does not exist.
  4  The node or the store is unavailable.
  5  The API token is missing, wrong or read-only."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node beside one instance of an app
    #[command(after_help = "\
RINGWAY_SECRET is the secret that a node needs to join the cluster. RINGWAY_API_TOKEN is the token
that a caller needs to use the API. To read either value from a file, set RINGWAY_SECRET_FILE or
RINGWAY_API_TOKEN_FILE instead.

Example:
  ringway serve --name n1 --app http://127.0.0.1:3000 --join seed.example:7946")]
    Serve(Box<Flags>),
    /// Run a temporary cluster on this machine, to try Ringway and test failures
    #[command(
        after_help = "Examples:\n  ringway dev --nodes 5\n  ringway dev --config ringway.toml -- python app.py"
    )]
    Dev(dev::Options),
    /// Show the cluster, its problems, and how to fix them
    #[command(after_help = "Example:\n  ringway status --api http://127.0.0.1:8081")]
    Status(client::Options),
    /// Show which member owns a key
    #[command(after_help = "Example:\n  ringway lookup alice -n 3")]
    Lookup(inspect::Lookup),
    /// List, drain and retire members
    #[command(subcommand, after_help = "Examples:\n  ringway member list\n  ringway member drain n2")]
    Member(members::Verb),
    /// Create, show and transfer roles
    #[command(after_help = "Examples:\n  ringway role list\n  ringway role transfer primary --to n2")]
    Role(roles::RoleCommand),
    /// Create, show, pause and resume queues, and manage their events
    #[command(after_help = "Examples:\n  ringway queue list\n  ringway queue pause receipts --node n2")]
    Queue(queues::QueueCommand),
    /// Start, show, cancel and resume sagas
    #[command(after_help = "Examples:\n  ringway saga list --state stuck\n  ringway saga resume order-17")]
    Saga(sagas::SagaCommand),
    /// Show and delete the state of actors
    #[command(after_help = "Example:\n  ringway actor show cart alice")]
    Actor(keys::ActorCommand),
    /// Count, look up and clear idempotency keys
    #[command(
        after_help = "Examples:\n  ringway idempotency list\n  ringway idempotency show checkout 8e03978e"
    )]
    Idempotency(keys::IdempotencyCommand),
    /// Back up the store of a running cluster to a file
    #[command(after_help = "Example:\n  ringway backup monday.backup")]
    Backup(backup::Backup),
    /// Restore a backup, or a surviving data directory, as a new store
    #[command(after_help = "Example:\n  ringway restore monday.backup --name n1 --data-dir new-data")]
    Restore(backup::Restore),
    /// Follow the control stream, which reports changes in the cluster
    #[command(after_help = "Example:\n  ringway events --json | jq .")]
    Events(client::Options),
    /// Check a config file without starting anything
    #[command(after_help = "Example:\n  ringway check ringway.toml")]
    Check {
        /// The config file to check
        #[arg(env = "RINGWAY_CONFIG")]
        file: PathBuf,
    },
    /// Check that a node is ready for requests. Use this command as a container's health check
    #[command(after_help = "Example:\n  ringway ready 127.0.0.1:8080")]
    Ready(inspect::Ready),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(ringway completions bash)")]
    Completions {
        /// The shell to print completions for
        shell: clap_complete::Shell,
    },
    #[command(flatten)]
    MemberChange(members::MemberChange),
    /// Run the counter app that `dev` uses by default
    #[command(hide = true)]
    Counter(dev::counter::Options),
    /// Run a command until a deadline, or until Ringway dies
    #[command(hide = true)]
    Watchdog(process::WatchdogArguments),
}

pub fn main() -> ExitCode {
    let mut parser = without_empty_variables(Cli::command());
    let cli = Cli::from_arg_matches(&parser.get_matches_mut())
        .unwrap_or_else(|error| error.format(&mut parser).exit());
    match cli.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(match error.downcast_ref::<Problem>().map(|problem| problem.code) {
                Some(Code::NotFound) => 3,
                Some(Code::Unreachable | Code::StoreUnavailable) => 4,
                Some(Code::Unauthorized | Code::Forbidden) => 5,
                _ => 1,
            })
        }
    }
}

/// Makes an empty environment variable count as unset. Docker Compose passes an empty string for each variable that
/// has no value.
fn without_empty_variables(parser: clap::Command) -> clap::Command {
    let is_empty = |variable| std::env::var_os(variable).is_some_and(|value| value.is_empty());
    parser
        .mut_args(|arg| {
            if arg.get_env().map(ToOwned::to_owned).is_some_and(is_empty) { arg.env(None) } else { arg }
        })
        .mut_subcommands(without_empty_variables)
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Serve(flags) => serve(*flags),
            Self::Dev(options) => block_on(dev::run(options)),
            Self::Status(options) => block_on(status::run(options)),
            Self::Lookup(options) => block_on(inspect::lookup(options)),
            Self::Member(verb) => block_on(members::run(verb)),
            Self::MemberChange(change) => block_on(members::run(members::Verb::MemberChange(change))),
            Self::Queue(command) => block_on(queues::run(command)),
            Self::Saga(command) => block_on(sagas::run(command)),
            Self::Actor(command) => block_on(keys::run_actor(command)),
            Self::Idempotency(command) => block_on(keys::run_idempotency(command)),
            Self::Backup(options) => block_on(backup::back_up(options)),
            Self::Restore(options) => block_on(backup::restore(options)),
            Self::Ready(options) => block_on(inspect::ready(options)),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "ringway", &mut script);
                String::from_utf8(script).map(print).map_err(Into::into)
            }
            Self::Check { file } => check(&file),
            Self::Counter(options) => block_on(dev::counter::run(options)),
            Self::Watchdog(arguments) => std::process::exit(process::run_watchdog(arguments)?),
            Self::Role(command) => block_on(roles::run(command)),
            Self::Events(options) => block_on(inspect::events(options)),
        }
    }
}

/// Runs a node, and then exits. A fatal error goes through the log, because a direct write to standard error would
/// block for ever if nobody reads it.
fn serve(flags: Flags) -> ! {
    telemetry::start_logging(flags.log_format == "json");
    process::end_process_on_panic();
    let result = block_on(node::run(flags)).inspect_err(|error| tracing::error!("{error:#}"));
    process::exit(result.is_err().into())
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn check(file: &Path) -> Result<()> {
    let config = Config::read(file)?;
    config.tls.iter().chain(&config.api_tls).try_for_each(|tls| proxy::load_certificate(tls).map(drop))?;
    Plan::check(&config)?;
    let names: Vec<_> = config.routes.keys().map(|name| name.as_str()).collect();
    let routes = if names.is_empty() { "none".into() } else { names.join(", ") };
    print(format_args!("{} is valid. Routes: {routes}", file.display()));
    Ok(())
}
