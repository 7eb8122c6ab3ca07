//! The vocabulary of every test that starts the real binary.

pub mod app;
mod cluster;
#[cfg(target_os = "linux")]
mod faults;
pub mod http;
mod inbox;
mod load;
mod node;
mod relay;
pub mod tls;

use std::time::{Duration, Instant};

pub use cluster::{Cluster, TwoHops};
pub use inbox::Inbox;
pub use load::Load;
pub use node::{Launch, Node, ringway, run};
pub use relay::{Relay, Udp};

pub const SECRET: &str = "a secret of at least thirty-two characters";

/// A gate that is shut until a test opens it.
pub type Latch = tokio_util::sync::CancellationToken;

pub fn ok() -> (u16, String) {
    (200, String::new())
}

/// Far longer than anything takes, so that only a real fault reaches it.
const PATIENCE: Duration = Duration::from_secs(40);

/// Waits for a condition.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !soon(what, condition()).await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Waits for a future that would hang if the product were wrong.
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
