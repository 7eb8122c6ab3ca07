//! Runs a role's commands under a watchdog.

use std::io;
use std::process::ExitStatus;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::config;
use crate::config::Name;
use crate::process;
use crate::process::{Group, NO_DEADLINE, Reach, Signal, uptime};
use crate::resilience::Backoff;
use crate::session::Lease;
use crate::units::Span;

const RESTARTS: Backoff = Backoff { initial_delay: Span(100), max_delay: Span::seconds(10) };

pub struct Commands<'a> {
    pub settings: &'a config::Role,
    pub me: &'a Name,
    pub role: &'a str,
    pub fence: u64,
    pub lease: &'a Lease,
    pub session: u64,
}

impl Commands<'_> {
    /// It is killed if the lease runs out.
    pub async fn promote(&self) -> io::Result<()> {
        self.once(&self.settings.on_promote, true).await
    }

    pub async fn demote(&self) -> io::Result<()> {
        self.once(&self.settings.on_demote, false).await
    }

    /// Keeps `run` alive. Returns after `stop`, once all that it started is dead.
    pub async fn keep_running(&self, stop: &CancellationToken) {
        let mut failures = 0;
        while !self.settings.run.is_empty() && !stop.is_cancelled() {
            let started = Instant::now();
            let ended = self.supervise(&self.settings.run, Reach::Tree, true, NO_DEADLINE, stop).await;
            failures = if started.elapsed() > RESTARTS.max_delay.duration() { 1 } else { failures + 1 };
            let delay = RESTARTS.after(failures, 0.0);
            if !stop.is_cancelled() {
                let cause = ended.map_or_else(|error| error.to_string(), |status| status.to_string());
                warn!(role = self.role, %cause, "the role's `run` command ended; restarting it in {delay:?}");
            }
            stop.run_until_cancelled(sleep(delay)).await;
        }
    }

    async fn once(&self, arguments: &[String], needs_lease: bool) -> io::Result<()> {
        if arguments.is_empty() {
            return Ok(());
        }
        let limit = uptime() + self.settings.timeout;
        match self
            .supervise(arguments, Reach::ProcessGroup, needs_lease, limit, &CancellationToken::new())
            .await?
        {
            status if status.success() => Ok(()),
            _ if uptime() >= limit => {
                Err(io::Error::other(format!("it took longer than {:?}", self.settings.timeout)))
            }
            status => Err(io::Error::other(status.to_string())),
        }
    }

    /// The watchdog holds the deadline, so it is kept even if this process is frozen.
    async fn supervise(
        &self,
        arguments: &[String],
        reach: Reach,
        needs_lease: bool,
        mut limit: Duration,
        stop: &CancellationToken,
    ) -> io::Result<ExitStatus> {
        let deadline = |limit: Duration| {
            if needs_lease { limit.min(self.lease.good_until(self.session)) } else { limit }
        };
        let (mut renewals, mut is_stopping) = (self.lease.watch(), false);
        let mut command = process::command(arguments, reach, deadline(limit))?;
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
            tokio::select! {
                status = group.wait() => return status,
                Ok(()) = renewals.changed() => {}
                () = stop.cancelled(), if !is_stopping => {
                    (is_stopping, limit) = (true, uptime() + self.settings.timeout);
                    group.signal_tree(Signal::SIGTERM);
                }
            }
            group.set_deadline(deadline(limit)).await;
        }
    }
}
