//! The commands.

mod client;
mod dev;
mod inspect;
mod members;
mod roles;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::config::{Config, Flags};
use crate::dispatch::Plan;
use crate::process::{self, print};
use crate::{node, proxy, telemetry};

/// Turns the instances of an ordinary HTTP app into a sharded, highly available cluster.
#[derive(Parser)]
#[command(version, after_help = "To try it: ringway dev")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node beside one instance of an app
    #[command(after_help = "\
RINGWAY_SECRET admits a node to the cluster, and RINGWAY_API_TOKEN a caller to the API. Each may
instead name a file, as RINGWAY_SECRET_FILE or RINGWAY_API_TOKEN_FILE.

Example:
  ringway serve --name n1 --app http://127.0.0.1:3000 --join seed.example:7946")]
    Serve(Box<Flags>),
    /// Run a cluster on this machine, to try and to break
    #[command(
        after_help = "Examples:\n  ringway dev --nodes 5\n  ringway dev --config ringway.toml -- python app.py"
    )]
    Dev(dev::Options),
    /// Show the cluster's members
    #[command(after_help = "Example:\n  ringway status --api http://127.0.0.1:8081")]
    Status(client::Options),
    /// Show who owns a key
    #[command(after_help = "Example:\n  ringway lookup alice -n 3")]
    Lookup(inspect::Lookup),
    /// Take a member out of the ring, letting its requests finish
    #[command(after_help = "Example:\n  ringway drain n2")]
    Drain(members::Order),
    /// Put a drained member back
    #[command(after_help = "Example:\n  ringway undrain n2")]
    Undrain(members::Order),
    /// Put back a member that was damped for flapping
    #[command(after_help = "Example:\n  ringway undamp n2")]
    Undamp(members::Order),
    /// Take a member out of the store and the ring for good
    #[command(after_help = "Example:\n  ringway retire n2")]
    Retire(members::Order),
    /// Show and move leaders
    #[command(after_help = "Examples:\n  ringway role list\n  ringway role transfer primary --to n2")]
    Role(roles::RoleCommand),
    /// Follow the control stream
    #[command(after_help = "Example:\n  ringway events --json | jq .")]
    Events(client::Options),
    /// Check a config file without starting anything
    #[command(after_help = "Example:\n  ringway check ringway.toml")]
    Check {
        #[arg(env = "RINGWAY_CONFIG")]
        file: PathBuf,
    },
    /// The app that `dev` runs by default
    #[command(hide = true)]
    Counter(dev::counter::Options),
    /// Run a command until a deadline, or until Ringway dies
    #[command(hide = true)]
    Watchdog(process::Orders),
}

pub fn main() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Serve(flags) => {
                telemetry::start_logging();
                block_on(node::run(*flags))
            }
            Self::Dev(options) => block_on(dev::run(options)),
            Self::Status(options) => block_on(inspect::status(options)),
            Self::Lookup(options) => block_on(inspect::lookup(options)),
            Self::Drain(options) => block_on(members::order("drain", options)),
            Self::Undrain(options) => block_on(members::order("undrain", options)),
            Self::Undamp(options) => block_on(members::order("undamp", options)),
            Self::Check { file } => check(&file),
            Self::Counter(options) => block_on(dev::counter::run(options)),
            Self::Watchdog(orders) => std::process::exit(process::watch_over(orders)?),
            Self::Role(command) => block_on(roles::run(command)),
            Self::Events(options) => block_on(inspect::events(options)),
            Self::Retire(options) => block_on(members::retire(options)),
        }
    }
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
    config.tls.as_ref().map(proxy::load_certificate).transpose()?;
    Plan::check(&config)?;
    let names: Vec<_> = config.routes.keys().map(|name| name.as_str()).collect();
    let routes = if names.is_empty() { "none".into() } else { names.join(", ") };
    print(format_args!("{} is valid. Routes: {routes}", file.display()));
    Ok(())
}
