//! The log. A thread of its own writes it to standard error, so a reader that is slow or absent blocks no work.

use std::io::{BufWriter, IsTerminal};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

/// Past this many unwritten lines, further ones are lost and counted.
const MAX_WAITING_LINES: usize = 8192;

static WRITER: Mutex<Option<WorkerGuard>> = Mutex::new(None);
static LOSSES: OnceLock<ErrorCounter> = OnceLock::new();

/// `RINGWAY_LOG` filters the log.
pub fn start_logging(is_json: bool) {
    // openraft reports every retry, and whatever stops it is logged by the store.
    let filter = EnvFilter::new(
        format!("info,openraft=off,{}", std::env::var("RINGWAY_LOG").unwrap_or_default())
            .trim_end_matches(','),
    );
    let (lines, writer) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_WAITING_LINES)
        .lossy(true)
        .thread_name("log")
        .finish(BufWriter::new(std::io::stderr()));
    *WRITER.lock().expect("no holder panics") = Some(writer);
    LOSSES.get_or_init(|| lines.error_counter());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(lines)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    if is_json { logs.json().flatten_event(true).with_ansi(false).init() } else { logs.init() }
}

/// Gives the waiting lines about a second to be written. Call it before the process exits.
pub fn finish_logging() {
    // The guard complains on standard output when the log is blocked, and that may be blocked or closed too.
    let (finished, has_finished) = mpsc::channel::<()>();
    let finish = move || {
        let _sends_when_dropped = finished;
        drop(WRITER.lock().map(|mut writer| writer.take()));
    };
    if std::thread::Builder::new().spawn(finish).is_ok() {
        let _ = has_finished.recv_timeout(Duration::from_secs(1));
    }
}

pub fn lost_log_lines() -> u64 {
    LOSSES.get().map_or(0, |losses| losses.dropped_lines() as u64)
}
