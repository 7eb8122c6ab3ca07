//! Decides whether a panic ends the process. A node must not keep running after it has lost one of its parts.
//!
//! - A panic while serving a request fails only that request, and is counted.
//! - Any other panic ends the process. A background task that ends early also ends the process. The node's
//!   supervisor restarts the node, and the other nodes take over in the meantime.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use prometheus_client::metrics::counter::Counter;
use tracing::error;

use crate::runtime::{self, Handle};

/// The number of panics in this process, including the panics that were caught.
pub static PANICS: LazyLock<Counter> = LazyLock::new(Counter::default);

static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether the panic hook lets the process continue after a panic on this thread.
    static SURVIVES_PANICS: Cell<bool> = const { Cell::new(false) };
}

/// Installs a panic hook that logs each panic. The hook then ends the process, unless the panicking thread
/// [survives panics](survive_panics).
pub fn end_process_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        PANICS.inc();
        let thread = std::thread::current();
        let location = panic.location().map(ToString::to_string);
        let cause = panic.payload_as_str();
        error!(thread = thread.name(), cause, "panicked at {}", location.unwrap_or_default());
        if !SURVIVES_PANICS.get() && !IS_EXITING.load(Relaxed) {
            exit_on_bug("an essential part of the node has panicked");
        }
    }));
}

/// Lets the process survive panics on the current thread, which should be a thread that serves requests. The
/// thread's background tasks must be wrapped in [`exit_on_panic`].
pub fn survive_panics() {
    SURVIVES_PANICS.set(true);
}

/// Runs `work`, and returns `None` if it panics. The panic does not end the process.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let before = SURVIVES_PANICS.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    SURVIVES_PANICS.set(before);
    result.ok()
}

/// Runs `work`, and ends the process if it panics, even on a thread that survives panics.
pub async fn exit_on_panic<T>(name: &str, work: impl Future<Output = T>) -> T {
    let result = AssertUnwindSafe(work).catch_unwind().await;
    result.unwrap_or_else(|_| exit_on_bug(&format!("the task for {name} has panicked")))
}

/// Starts a task that must last as long as the process. The process ends if the task returns or panics.
pub fn spawn_forever(runtime: &Handle, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
    runtime.spawn(async move {
        exit_on_panic(name, work).await;
        exit_on_bug(&format!("the task for {name} has ended early"));
    });
}

fn exit_on_bug(cause: &str) -> ! {
    error!("exiting, because {cause}; this is a bug in Ringway");
    exit(1)
}

/// Flushes the log and exits. A panic after this call cannot change the exit code.
pub fn exit(code: i32) -> ! {
    IS_EXITING.store(true, Relaxed);
    crate::telemetry::finish_logging();
    runtime::process::exit(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs one case of the test below. It runs in a child process, because most cases end the process.
    #[tokio::test]
    #[ignore = "the test below runs it"]
    async fn child() {
        end_process_on_panic();
        let case = std::env::var("CASE").unwrap_or_default();
        let runtime = Handle::current();
        if case.starts_with("worker") {
            survive_panics();
        }
        match case.as_str() {
            "task" | "worker request" => drop(runtime.spawn(async { panic!() })),
            "worker task" => drop(runtime.spawn(exit_on_panic("a test", async { panic!() }))),
            "early end" => spawn_forever(&runtime, "a test", async {}),
            _ => assert_eq!(catch_panic(|| panic!()), None::<()>),
        }
        runtime.spawn(async {}).await.unwrap();
        assert_eq!(PANICS.get(), 1);
    }

    #[test]
    fn only_a_requests_panic_leaves_the_process_running() {
        for (case, code) in
            [("task", 1), ("worker task", 1), ("early end", 1), ("worker request", 0), ("caught", 0)]
        {
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            let output =
                child.args(["--ignored", "supervise::tests::child"]).env("CASE", case).output().unwrap();
            assert_eq!(output.status.code(), Some(code), "{case}");
            assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"));
        }
    }
}
