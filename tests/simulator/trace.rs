//! The record of one run: a timeline for people, a digest of every step, the milestones reached, and any broken promise.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use serde::{Deserialize, Serialize};
use strum::{EnumIter, EnumMessage, IntoEnumIterator};
use tracing_subscriber::EnvFilter;

use crate::faults::Fault;
use crate::world::{Process, now};

pub const ONE_OWNER: &str = "One owner";
pub const HONEST_PROXY: &str = "Honest proxy";
pub const NO_UNSAFE_REPEAT: &str = "No unsafe repeat";
pub const DURABLE: &str = "Acknowledged means durable";
pub const ONE_AT_A_TIME: &str = "One at a time";
pub const PAUSE_HOLDS: &str = "Pause holds";
pub const NOTHING_DROPPED: &str = "Nothing is dropped silently";
pub const BOUNDED: &str = "Everything is bounded";
pub const NO_OUTAGE: &str = "One sick node is not an outage";
pub const NO_STARVATION: &str = "No caller starves another";
pub const SAME_ROWS: &str = "Replicas hold the same rows";
pub const EXACTLY_ONCE: &str = "A turn happens exactly once";
pub const IN_ORDER: &str = "Events keep their order";
pub const SAGAS_END: &str = "A saga is completed or undone";
pub const WORK_FINISHES: &str = "All work finishes once the faults stop";
pub const NO_BUG: &str = "No node reports a bug";

/// A situation that is hard to reach. Where a milestone has a message, a log line with that text marks it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    EnumIter,
    EnumMessage,
    strum::Display,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case")]
pub enum Milestone {
    StoreLeaderChanged,
    #[strum(message = "caught up from a snapshot")]
    SnapshotInstalled,
    VoterReplaced,
    #[strum(message = "waits for a spare to replace it")]
    VoterWaitedForSpare,
    #[strum(message = "is slow, so it gives up leading the store")]
    SlowLeaderSteppedDown,
    #[strum(message = "is stuck, so it gives up leading the store")]
    StuckLeaderSteppedDown,
    #[strum(message = "will keep trying to restart it")]
    ReplicaRestarted,
    #[strum(message = "this node's replica is damaged")]
    ReplicaSetAside,
    #[strum(message = "its log went backwards")]
    OldCopyDetected,
    WriteTorn,
    CrashedDuringDiskJob,
    RowsCompared,
    #[strum(message = "session with the store expired")]
    SessionExpired,
    #[strum(message = "a thread is stuck")]
    StuckThreadDetected,
    #[strum(message = "lease ran out, so it no longer leads")]
    LeaderLostLease,
    SessionEndedDuringTurn,
    #[strum(message = "gave up on a turn")]
    TurnGivenUp,
    ActorMoved,
    StaleSaveRefused,
    TurnHappenedOnce,
    HeldSaveDiscarded,
    CommitRefused,
    CommittedTurnRanAgain,
    SavedOutsideTurn,
    ReleasedStateMoved,
    IdleKeyReleased,
    StandInServed,
    OutcomeUnknown,
    BodyCutOff,
    ReplyReplayed,
    KeyLeftUnknown,
    BatchRedelivered,
    DuplicatePublishIgnored,
    #[strum(message = "dead_letter:")]
    DeadLetter,
    QueuePaused,
    SagaCallRepeated,
    SagaCompensated,
    LoadRefused,
    ServedBesideSickNode,
    ServedBesideFlood,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Trace {
    pub timeline: Vec<String>,
    /// Describes the first promise that was broken. The run ends there.
    pub breach: Option<String>,
    pub faults: BTreeMap<Fault, u64>,
    pub milestones: BTreeMap<Milestone, u64>,
    pub is_verbose: bool,
}

thread_local! {
    pub static TRACE: RefCell<Trace> = RefCell::default();
    static HASHER: RefCell<DefaultHasher> = RefCell::default();
}

/// Adds to the digest. It covers the time of every poll of a task, the size of every write to a connection or a file,
/// every answer's status, and the replicas' rows.
pub fn record(step: impl Hash) {
    HASHER.with_borrow_mut(|hasher| step.hash(hasher));
}

pub fn digest() -> u64 {
    HASHER.with_borrow(Hasher::finish)
}

/// Adds a line to the timeline.
pub fn note(text: impl Display) {
    let line = format!("{:>11.6}  {:<9}  {text}", now().as_secs_f64(), Process::current().name());
    TRACE.with_borrow_mut(|trace| trace.timeline.push(line));
}

/// Adds a line to a verbose timeline.
pub fn detail(text: impl Display) {
    if TRACE.with_borrow(|trace| trace.is_verbose) {
        note(text);
    }
}

pub fn count(fault: Fault, what: impl Display) {
    note(format_args!("FAULT {fault}: {what}"));
    TRACE.with_borrow_mut(|trace| *trace.faults.entry(fault).or_default() += 1);
}

pub fn reach(milestone: Milestone) {
    reach_times(milestone, 1);
}

pub fn reach_times(milestone: Milestone, times: u64) {
    if times > 0 {
        TRACE.with_borrow_mut(|trace| *trace.milestones.entry(milestone).or_default() += times);
    }
}

pub fn reach_if(is_reached: bool, milestone: Milestone) {
    if is_reached {
        reach(milestone);
    }
}

pub fn fail(promise: &'static str, detail: impl Display) {
    if !has_failed() {
        let breach = format!("broke \"{promise}\" at {:.6} s: {detail}", now().as_secs_f64());
        TRACE.with_borrow_mut(|trace| trace.breach = Some(breach));
    }
}

pub fn has_failed() -> bool {
    TRACE.with_borrow(|trace| trace.breach.is_some())
}

/// Breaks `promise` unless the condition holds. The remaining arguments describe the breach, as for `format!`.
macro_rules! check {
    ($promise:expr, $condition:expr, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::trace::fail($promise, format_args!($($detail)+));
        }
    };
}
pub(crate) use check;

/// Sends the nodes' logs, and the messages of panics, to the timeline of the run that caused them.
pub fn capture_logs_and_panics() {
    let directives = format!("off,simulator=info,{}", std::env::var("RINGWAY_LOG").unwrap_or_default());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(directives.trim_end_matches(',')))
        .with_writer(|| LogWriter)
        .without_time()
        .with_target(false)
        .with_ansi(false)
        .init();
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() == Some(crate::run::THREAD_NAME) {
            if Process::current().is_alive() {
                let message = panic.to_string().replace('\n', " ");
                note(&message);
                crate::cluster::check_panic(&message);
            }
        } else {
            print_panic(panic);
        }
    }));
}

struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        if Process::current().is_alive() {
            note(line.trim());
            let is_marked =
                |milestone: &Milestone| milestone.get_message().is_some_and(|text| line.contains(text));
            Milestone::iter().filter(is_marked).for_each(reach);
            crate::cluster::check_log_line(line.trim());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
