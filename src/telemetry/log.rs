//! The log. A dedicated thread writes the log to standard error, so a slow or absent reader blocks no work.

use std::io::{BufWriter, IsTerminal};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

/// The most lines that may wait to be written. Further lines are dropped and counted.
const MAX_WAITING_LINES: usize = 8192;

/// The guard of the log's thread. Dropping the guard flushes the waiting lines.
static WRITER: Mutex<Option<WorkerGuard>> = Mutex::new(None);
static DROPPED_LINES: OnceLock<ErrorCounter> = OnceLock::new();

/// Starts the log's thread. The variable `RINGWAY_LOG` filters the log.
pub fn start_logging(is_json: bool) {
    // openraft's log is off because it reports every retry. The store itself logs any error that stops openraft.
    let directives = format!("info,openraft=off,{}", std::env::var("RINGWAY_LOG").unwrap_or_default());
    let filter = EnvFilter::new(directives.trim_end_matches(','));
    let (lines, writer) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_WAITING_LINES)
        .lossy(true)
        .thread_name("log")
        .finish(BufWriter::new(std::io::stderr()));
    *WRITER.lock().expect("no holder panics") = Some(writer);
    DROPPED_LINES.get_or_init(|| lines.error_counter());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(lines)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    if is_json { logs.json().flatten_event(true).with_ansi(false).init() } else { logs.init() }
}

/// Waits up to a second for the waiting lines to be written. Call this before the process exits.
pub fn finish_logging() {
    // Drop the guard on another thread. If the log is blocked, the guard prints a complaint to standard output,
    // which may be blocked or closed too.
    let (finished, has_finished) = mpsc::channel::<()>();
    let finish = move || {
        let _disconnects_when_dropped = finished;
        drop(WRITER.lock().map(|mut writer| writer.take()));
    };
    if std::thread::Builder::new().spawn(finish).is_ok() {
        let _ = has_finished.recv_timeout(Duration::from_secs(1));
    }
}

pub fn lost_log_lines() -> u64 {
    DROPPED_LINES.get().map_or(0, |counter| counter.dropped_lines() as u64)
}
