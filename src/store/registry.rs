//! The registry of the commands and queries that this version knows, and of the work that the leader polls for.

use std::io;

use bytes::Bytes;

use super::machine::rows::{Rows, RowsMut, decode, encode};
use super::machine::watch::{Watch, Watched};
use super::machine::{ApplyContext, Command, Query};
use super::raft::records::EncodedCommand;
use crate::runtime::{HashMap, Instant};

/// The leader's term and clocks, at the moment when it answers a query or looks for due work.
#[derive(Clone, Copy, Debug)]
pub struct LeaderTerm {
    /// The Raft term, which identifies one unbroken period of leadership.
    pub term: u64,
    /// The leader's monotonic clock.
    pub now: Instant,
    /// The fence and times that an entry would get if it were proposed now.
    pub context: ApplyContext,
}

/// Every command and query that this version knows, by name.
#[derive(Default)]
pub struct Machines {
    commands: HashMap<&'static str, AnyCommand>,
    queries: HashMap<&'static str, AnyQuery>,
    /// The functions registered with [`Self::due`].
    due: Vec<Box<DueFn>>,
    /// The functions registered with [`Self::on_restore`].
    pub(super) restored: Vec<RestoreHook>,
    /// The functions registered with [`Self::on_upgrade`].
    pub(super) upgrades: Vec<UpgradeHook>,
}

type DueFn = dyn Fn(&dyn Rows, LeaderTerm) -> io::Result<Vec<EncodedCommand>> + Send + Sync;
type RestoreHook = fn(&mut dyn RowsMut, ApplyContext) -> io::Result<()>;
type UpgradeHook = fn(&mut dyn RowsMut) -> io::Result<()>;
type AnswerFn = dyn Fn(&[u8], &dyn Rows, LeaderTerm) -> io::Result<Bytes> + Send + Sync;

/// A type-erased [`Command`], whose functions take the encoded command.
pub(super) struct AnyCommand {
    pub apply: fn(&[u8], &mut dyn RowsMut, ApplyContext) -> io::Result<Bytes>,
    /// Returns whether the command adds data, or an error if the body cannot be decoded.
    pub validate: fn(&[u8]) -> io::Result<bool>,
}

/// A type-erased [`Query`], whose functions take the encoded query.
pub(super) struct AnyQuery {
    pub answer: Box<AnswerFn>,
    pub watched_row: fn(&[u8], &dyn Rows) -> io::Result<Option<String>>,
    pub may_be_stale: fn(&[u8], &dyn Rows) -> io::Result<bool>,
}

impl Machines {
    /// Registers a command. Call this through [`register_commands`](super::register_commands).
    pub fn add_command<C: Command>(&mut self) {
        let command = AnyCommand {
            apply: |body, rows, context| Ok(encode(&decode::<C>(body)?.apply(rows, context)?)),
            validate: |body| Ok(decode::<C>(body)?.adds_data()),
        };
        assert!(self.commands.insert(C::NAME, command).is_none(), "two commands are named {}", C::NAME);
    }

    /// Registers a query, with the function that answers it.
    pub fn query<Q: Query>(
        &mut self,
        answer: impl Fn(Q, &dyn Rows, LeaderTerm) -> io::Result<Q::Answer> + Send + Sync + 'static,
    ) -> &mut Self {
        let query = AnyQuery {
            answer: Box::new(move |body, rows, leader_term| {
                Ok(encode(&answer(decode(body)?, rows, leader_term)?))
            }),
            watched_row: |body, rows| decode::<Q>(body)?.watched_row(rows),
            may_be_stale: |body, rows| decode::<Q>(body)?.may_be_stale(rows),
        };
        assert!(self.queries.insert(Q::NAME, query).is_none(), "two queries are named {}", Q::NAME);
        self
    }

    /// Registers the query for a value that nodes follow.
    pub fn watched<W: Watched>(&mut self) -> &mut Self {
        self.query(|query: Watch<W>, rows, _| query.answer(rows))
    }

    /// Registers a function that the leader polls for commands that are due. Those commands apply in the leader's
    /// current term or not at all.
    pub fn due<C: Command>(
        &mut self,
        due: impl Fn(&dyn Rows, LeaderTerm) -> io::Result<Vec<C>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.due.push(Box::new(move |rows, leader_term| {
            Ok(due(rows, leader_term)?.iter().map(EncodedCommand::of).collect())
        }));
        self
    }

    /// Registers a function that adjusts a backup's rows before they become a new store.
    pub fn on_restore(&mut self, adjust: RestoreHook) -> &mut Self {
        self.restored.push(adjust);
        self
    }

    /// Registers a function that upgrades the rows of an earlier format.
    ///
    /// Each replica runs `upgrade` independently, possibly at a different log index. So `upgrade` may only compute
    /// derived rows that commands also keep up to date.
    pub fn on_upgrade(&mut self, upgrade: UpgradeHook) -> &mut Self {
        self.upgrades.push(upgrade);
        self
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn command_names(&self) -> impl Iterator<Item = &'static str> {
        self.commands.keys().copied()
    }

    pub(super) fn command_named(&self, name: &str) -> io::Result<&AnyCommand> {
        self.commands.get(name).ok_or_else(|| unknown(name))
    }

    pub(super) fn query_named(&self, name: &str) -> io::Result<&AnyQuery> {
        self.queries.get(name).ok_or_else(|| unknown(name))
    }

    /// Returns each feature's due commands. The results are separate, so an error in one feature does not block the
    /// others.
    pub(super) fn all_due(
        &self,
        rows: &dyn Rows,
        leader_term: LeaderTerm,
    ) -> Vec<io::Result<Vec<EncodedCommand>>> {
        self.due.iter().map(|due| due(rows, leader_term)).collect()
    }
}

fn unknown(name: &str) -> io::Error {
    io::Error::other(format!("this version has no {name:?}; upgrade this node"))
}
