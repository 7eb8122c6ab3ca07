//! Decides what a panic costs. A node that has lost a part must not go on as if it were whole.
//!
//! - A panic while serving a request fails only that request, and is counted.
//! - Any other panic ends the process, and so does a background task that ends early. The node's supervisor
//!   restarts it, and meanwhile the other nodes take over.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use prometheus_client::metrics::counter::Counter;
use tokio::runtime::Handle;
use tracing::error;

pub static PANICS: LazyLock<Counter> = LazyLock::new(Counter::default);

static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static SURVIVES_PANICS: Cell<bool> = const { Cell::new(false) };
}

/// From now on a panic is logged, and ends the process unless its thread [survives](survive_panics) it.
pub fn end_process_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        PANICS.inc();
        let thread = std::thread::current();
        let (place, cause) = (panic.location().map(ToString::to_string), panic.payload_as_str());
        error!(thread = thread.name(), cause, "panicked at {}", place.unwrap_or_default());
        if !SURVIVES_PANICS.get() && !IS_EXITING.load(Relaxed) {
            end_process("a part that the node cannot do without has panicked");
        }
    }));
}

/// For a thread that serves requests. Its background tasks must be wrapped in [`vital`].
pub fn survive_panics() {
    SURVIVES_PANICS.set(true);
}

/// `None` if `work` panics.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let before = SURVIVES_PANICS.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    SURVIVES_PANICS.set(before);
    result.ok()
}

/// Ends the process if `work` panics, on whichever thread it runs.
pub async fn vital<T>(name: &str, work: impl Future<Output = T>) -> T {
    let result = AssertUnwindSafe(work).catch_unwind().await;
    result.unwrap_or_else(|_| end_process(&format!("the task for {name} has panicked")))
}

/// Starts a task that must last as long as the process.
pub fn spawn_forever(thread: &Handle, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
    thread.spawn(async move {
        vital(name, work).await;
        end_process(&format!("the task for {name} has ended early"));
    });
}

fn end_process(cause: &str) -> ! {
    error!("exiting, because {cause}; this is a bug in Ringway");
    exit(1)
}

/// Exits once the log is written. A panic from here on changes nothing.
pub fn exit(code: i32) -> ! {
    IS_EXITING.store(true, Relaxed);
    crate::telemetry::finish_logging();
    std::process::exit(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs in a child process, since most cases end it.
    #[tokio::test]
    #[ignore = "the test below runs it"]
    async fn child() {
        end_process_on_panic();
        let (case, thread) = (std::env::var("CASE").unwrap_or_default(), Handle::current());
        if case.starts_with("worker") {
            survive_panics();
        }
        match case.as_str() {
            "task" | "worker request" => drop(thread.spawn(async { panic!() })),
            "worker task" => drop(thread.spawn(vital("a test", async { panic!() }))),
            "early end" => spawn_forever(&thread, "a test", async {}),
            _ => assert_eq!(catch_panic(|| panic!()), None::<()>),
        }
        thread.spawn(async {}).await.unwrap();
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
