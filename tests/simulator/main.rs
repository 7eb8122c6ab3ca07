//! Runs whole clusters on one thread, with a simulated clock, network and disks. A seed decides everything in a run.
//!
//! This program compiles Ringway's own source, except that [`runtime`] takes the place of `src/runtime`.
//! `docs/simulator.md` explains how to use it, and how to add a feature to it.

/// Ringway's modules, apart from the command line and the runtime.
#[path = "../../src"]
#[allow(unused, reason = "the command line and the unit tests use the rest")]
mod ringway {
    pub mod actor;
    pub mod api;
    pub mod config;
    pub mod console;
    pub mod dispatch;
    pub mod events;
    pub mod gateway;
    pub mod gossip;
    pub mod idempotency;
    pub mod json;
    pub mod mailbox;
    pub mod members;
    pub mod node;
    pub mod path;
    pub mod peer;
    pub mod problem;
    pub mod process;
    pub mod proxy;
    pub mod queue;
    pub mod release;
    pub mod resilience;
    pub mod ring;
    pub mod role;
    pub mod roster;
    pub mod saga;
    pub mod session;
    pub mod store;
    pub mod telemetry;
    pub mod units;
}

mod app;
mod client;
mod cluster;
mod faults;
mod host;
mod plan;
mod quick;
mod report;
mod run;
mod runtime;
mod trace;
mod workloads;
mod world;

use std::process::ExitCode;

use clap::Parser;
use ringway::*;

use crate::report::Report;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs whole clusters through simulated faults, and checks Ringway's promises
#[derive(Parser)]
#[command(bin_name = "scripts/simulate", arg_required_else_help = true)]
struct Options {
    /// The seed to run, or the first of several. A run of one seed prints its timeline, and then its digest
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Run this many seeds on all cores, and print the timeline of the first that fails
    #[arg(long, value_name = "N")]
    seeds: Option<u64>,
    /// Run all the seeds even if one fails, and print only one line for each failure
    #[arg(long, requires = "seeds")]
    keep_going: bool,
    /// Add every call and every request that an app sees to the timeline
    #[arg(long, conflicts_with = "seeds")]
    verbose: bool,
    /// Print the outcome of one seed as JSON
    #[arg(long, conflicts_with = "seeds")]
    json: bool,
}

fn main() -> ExitCode {
    trace::capture_logs_and_panics();
    // `cargo test` passes the arguments of a test harness, and `scripts/simulate` passes a word of its own first.
    if std::env::args().nth(1).as_deref() != Some("simulate") {
        return quick::run_tests();
    }
    let options = Options::parse_from(std::env::args().skip(1));
    let has_failed = match options.seeds {
        Some(count) => {
            let report =
                Report::of(options.seed..options.seed.saturating_add(count), options.keep_going, |_| false);
            process::print(&report);
            report.has_failed()
        }
        None => {
            let outcome = run::here(options.seed, options.verbose);
            let as_json = || serde_json::to_string(&outcome).expect("an outcome is plain data");
            process::print(if options.json { as_json() } else { outcome.to_string() });
            outcome.trace.breach.is_some()
        }
    };
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
