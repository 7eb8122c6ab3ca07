//! One run: found a cluster, call it, break it, let it heal, and check what it then holds.

use std::fmt;
use std::process::Command;
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::resource::{Resource, setrlimit};
use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::client::Call;
use crate::cluster::{Cluster, cluster};
use crate::faults::{openings, storm};
use crate::plan::{Opening, Plan};
use crate::runtime::LIMIT_DIVISOR;
use crate::trace::{self, BOUNDED, TRACE, Trace, WORK_FINISHES};
use crate::world::{self, network, random, scheduler};

pub const THREAD_NAME: &str = "world";
/// How long a cluster with no fault may take to heal, or to finish its work. It allows for TCP's backoff after a long
/// partition.
pub const TIME_TO_HEAL: Duration = Duration::from_secs(90);
/// An idle node has fewer tasks than this, even in the largest cluster.
const MAX_IDLE_TASKS: f64 = 250.0;
/// The address space of a run, so that a node whose memory grows without bound fails the run and not the machine.
const MAX_MEMORY: u64 = 3 << 30;
/// A run that lasts longer than this is stuck in a wait of the simulator's own.
const MAX_RUN_TIME: Duration = Duration::from_secs(400);

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub seed: u64,
    pub trace: Trace,
    pub digest: u64,
    pub simulated_time: Duration,
    pub cpu_time: Duration,
}

/// Runs one seed in this process, which must not have run another.
pub fn here(seed: u64, is_verbose: bool) -> Outcome {
    setrlimit(Resource::RLIMIT_AS, MAX_MEMORY, MAX_MEMORY).expect("a limit can be lowered");
    let run = move || {
        random::set_seed(seed);
        TRACE.with_borrow_mut(|trace| trace.is_verbose = is_verbose);
        scheduler::run(run());
        let cpu_time = ClockId::CLOCK_PROCESS_CPUTIME_ID.now().expect("the clock exists").into();
        Outcome { seed, digest: trace::digest(), trace: TRACE.take(), simulated_time: world::now(), cpu_time }
    };
    let thread = std::thread::Builder::new().name(THREAD_NAME.into()).stack_size(64 << 20).spawn(run);
    thread.expect("a thread starts").join().expect("the scheduler does not panic")
}

/// Runs one seed in a new process. No static value then passes from one run to the next, and a run that aborts ends no
/// other run.
pub fn apart(seed: u64) -> Outcome {
    let program = std::env::current_exe().expect("this program has a path");
    let output = Command::new(program).args(["simulate", "--json", "--seed", &seed.to_string()]).output();
    let output = output.expect("this program can be started");
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
        let breach =
            format!("ended its process, with {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        Outcome { seed, trace: Trace { breach: Some(breach), ..Trace::default() }, ..Outcome::default() }
    })
}

async fn run() {
    scheduler::call_at(MAX_RUN_TIME, || trace::fail(WORK_FINISHES, "the run has not ended"));
    let plan = Plan::choose();
    trace::note(format_args!("{plan:?}"));
    LIMIT_DIVISOR.set(plan.limit_divisor);
    network::set_latency(plan.network_latency);
    Cluster::start(plan);
    let Cluster { plan, workloads, .. } = cluster();
    if plan.opening == Opening::FaultsWhileFounding {
        storm::run(plan.storm_faults / 2).await;
    }
    until_well("the store is founded").await;
    workloads.set_up().await;

    let stop_calling = CancellationToken::new();
    let break_and_heal = async {
        openings::run(plan.opening).await;
        storm::run(plan.storm_faults).await;
        trace::note("the faults have stopped");
        until_well("the cluster has healed").await;
        stop_calling.cancel();
    };
    tokio::join!(workloads.keep_calling(&stop_calling), break_and_heal);

    trace::note("the callers have stopped");
    workloads.finish().await;
    cluster().until(BOUNDED, "every node has let go of its memory and tasks", TIME_TO_HEAL, is_idle).await;
    cluster().compare_rows(cluster().hosts().iter());
}

pub async fn until_well(what: &str) {
    cluster().until(WORK_FINISHES, what, TIME_TO_HEAL, async || cluster().is_well()).await;
}

async fn is_idle() -> bool {
    let answers =
        join_all(cluster().hosts().iter().map(|host| Call::api(host, "GET", "/metrics").send())).await;
    answers.iter().all(|answer| {
        let text = String::from_utf8_lossy(answer.body.as_deref().unwrap_or_default());
        let metric =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
        metric("ringway_mailboxes") == Some(0.0)
            && metric("ringway_body_memory_bytes") == Some(0.0)
            && metric("ringway_tasks").is_some_and(|tasks| tasks < MAX_IDLE_TASKS)
    })
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trace.timeline.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        match &self.trace.breach {
            Some(breach) => writeln!(f, "Seed {} {breach}", self.seed)?,
            None => writeln!(f, "Seed {} kept every promise for {:.0?}.", self.seed, self.simulated_time)?,
        }
        write!(f, "The digest of the trace is {:016x}", self.digest)
    }
}
