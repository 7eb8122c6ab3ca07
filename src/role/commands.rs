//! Runs a role's commands under a watchdog.

use std::io;
use std::process::ExitStatus;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::config::{self, Name};
use crate::process::{self, Group, KillScope, NO_DEADLINE, Signal};
use crate::resilience::Backoff;
use crate::runtime::{Instant, select, sleep, uptime};
use crate::session::Lease;
use crate::units::Span;

/// The backoff between restarts of a `run` command that keeps ending.
const RESTART_BACKOFF: Backoff = Backoff { initial_delay: Span(100), max_delay: Span::seconds(10) };

/// The `on_promote`, `run` and `on_demote` commands for one grant of a role.
pub struct Commands<'a> {
    pub settings: &'a config::Role,
    pub me: &'a Name,
    pub role: &'a str,
    pub fence: u64,
    pub lease: &'a Lease,
    pub session: u64,
}

impl Commands<'_> {
    /// Runs `on_promote`. The command is killed if the lease runs out.
    pub async fn promote(&self) -> io::Result<()> {
        self.run_to_completion(&self.settings.on_promote, true).await
    }

    /// Runs `on_demote`. The command runs even if the lease has run out.
    pub async fn demote(&self) -> io::Result<()> {
        self.run_to_completion(&self.settings.on_demote, false).await
    }

    /// Runs the `run` command, and restarts the command whenever it ends. After `stop` is cancelled, this function
    /// returns once the command and all its descendants are dead.
    pub async fn keep_running(&self, stop: &CancellationToken) {
        let mut failures = 0;
        while !self.settings.run.is_empty() && !stop.is_cancelled() {
            let started = Instant::now();
            let ended = self.supervise(&self.settings.run, KillScope::Tree, true, NO_DEADLINE, stop).await;
            failures =
                if started.elapsed() > RESTART_BACKOFF.max_delay.duration() { 1 } else { failures + 1 };
            let delay = RESTART_BACKOFF.after(failures, 0.0);
            if !stop.is_cancelled() {
                let cause = ended.map_or_else(|error| error.to_string(), |status| status.to_string());
                warn!(role = self.role, %cause, "the role's `run` command ended; restarting it in {delay:?}");
            }
            stop.run_until_cancelled(sleep(delay)).await;
        }
    }

    /// Runs a command to its end, within the role's `timeout`. An empty command succeeds at once.
    async fn run_to_completion(&self, arguments: &[String], needs_lease: bool) -> io::Result<()> {
        if arguments.is_empty() {
            return Ok(());
        }
        let limit = uptime() + self.settings.timeout;
        match self
            .supervise(arguments, KillScope::ProcessGroup, needs_lease, limit, &CancellationToken::new())
            .await?
        {
            status if status.success() => Ok(()),
            _ if uptime() >= limit => {
                Err(io::Error::other(format!("it took longer than {:?}", self.settings.timeout)))
            }
            status => Err(io::Error::other(status.to_string())),
        }
    }

    /// Runs a command until it exits. The command is killed at the uptime `limit`, or at the end of the lease if
    /// `needs_lease` is set and the lease ends first. Cancelling `stop` sends SIGTERM, and gives the command the
    /// role's `timeout` to exit.
    ///
    /// A separate watchdog process enforces the deadline, so the command is killed even if this process is frozen.
    async fn supervise(
        &self,
        arguments: &[String],
        scope: KillScope,
        needs_lease: bool,
        mut limit: Duration,
        stop: &CancellationToken,
    ) -> io::Result<ExitStatus> {
        let deadline = |limit: Duration| {
            if needs_lease { limit.min(self.lease.good_until(self.session)) } else { limit }
        };
        let mut renewals = self.lease.watch();
        let mut is_stopping = false;
        let mut command = process::command(arguments, scope, deadline(limit))?;
        command
            .env("RINGWAY_ROLE", self.role)
            .env("RINGWAY_FENCE", self.fence.to_string())
            .env("RINGWAY_NAME", self.me.as_str());
        if let Some(directory) = &self.settings.directory {
            command.current_dir(directory);
        }
        let cannot_start = |error| io::Error::other(format!("cannot start {:?}: {error}", arguments[0]));
        let mut group = Group::spawn(command).await.map_err(cannot_start)?;
        loop {
            select! {
                status = group.wait() => return status,
                Ok(()) = renewals.changed() => {}
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    limit = uptime() + self.settings.timeout;
                    group.signal_tree(Signal::SIGTERM);
                }
            }
            group.set_deadline(deadline(limit)).await;
        }
    }
}
