//! The commands and queries that this version knows, by name, and the work that the leader looks for.

use std::collections::HashMap;
use std::io;
use std::time::Instant;

use bytes::Bytes;

use super::machine::rows::{Rows, RowsMut, decode, encode};
use super::machine::{ApplyContext, Command, Query};
use super::raft::records::EncodedCommand;

/// One unbroken time as the store's leader.
#[derive(Clone, Copy, Debug)]
pub struct LeaderTerm {
    pub term: u64,
    pub now: Instant,
    /// What an entry would be stamped with now.
    pub stamp: ApplyContext,
}

/// Every command and query that this version knows, by name.
#[derive(Default)]
pub struct Machines {
    commands: HashMap<&'static str, AnyCommand>,
    queries: HashMap<&'static str, AnyQuery>,
    due: Vec<Box<Due>>,
    pub(super) restored: Vec<Adjustment>,
    pub(super) upgrades: Vec<Upgrade>,
}

type Due = dyn Fn(&dyn Rows, LeaderTerm) -> io::Result<Vec<EncodedCommand>> + Send + Sync;
type Adjustment = fn(&mut dyn RowsMut, ApplyContext) -> io::Result<()>;
type Upgrade = fn(&mut dyn RowsMut) -> io::Result<()>;
type Answering = dyn Fn(&[u8], &dyn Rows, LeaderTerm) -> io::Result<Bytes> + Send + Sync;

pub(super) struct AnyCommand {
    pub apply: fn(&[u8], &mut dyn RowsMut, ApplyContext) -> io::Result<Bytes>,
    /// Refuses a body that cannot be decoded, and says whether the command adds data.
    pub validate: fn(&[u8]) -> io::Result<bool>,
}

pub(super) struct AnyQuery {
    pub answer: Box<Answering>,
    pub awaits: fn(&[u8], &dyn Rows) -> io::Result<Option<String>>,
    pub may_be_stale: fn(&[u8], &dyn Rows) -> io::Result<bool>,
}

impl Machines {
    /// Use [`register_commands`].
    pub fn add_command<C: Command>(&mut self) {
        let command = AnyCommand {
            apply: |body, rows, stamp| Ok(encode(&decode::<C>(body)?.apply(rows, stamp)?)),
            validate: |body| Ok(decode::<C>(body)?.adds_data()),
        };
        assert!(self.commands.insert(C::NAME, command).is_none(), "two commands are named {}", C::NAME);
    }

    pub fn query<Q: Query>(
        &mut self,
        answer: impl Fn(Q, &dyn Rows, LeaderTerm) -> io::Result<Q::Answer> + Send + Sync + 'static,
    ) -> &mut Self {
        let query = AnyQuery {
            answer: Box::new(move |body, rows, leader_term| {
                Ok(encode(&answer(decode(body)?, rows, leader_term)?))
            }),
            awaits: |body, rows| decode::<Q>(body)?.awaits(rows),
            may_be_stale: |body, rows| decode::<Q>(body)?.may_be_stale(rows),
        };
        assert!(self.queries.insert(Q::NAME, query).is_none(), "two queries are named {}", Q::NAME);
        self
    }

    /// The leader asks `due` again and again. What it gives is applied in this reign or not at all.
    pub fn due<C: Command>(
        &mut self,
        due: impl Fn(&dyn Rows, LeaderTerm) -> io::Result<Vec<C>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.due.push(Box::new(move |rows, leader_term| {
            Ok(due(rows, leader_term)?.iter().map(EncodedCommand::of).collect())
        }));
        self
    }

    /// `adjust` is run on the rows of a backup, before they become a new store.
    pub fn on_restore(&mut self, adjust: Adjustment) -> &mut Self {
        self.restored.push(adjust);
        self
    }

    /// `upgrade` is run on the rows of an earlier format, by each replica for itself. Replicas may have applied
    /// different parts of the log by then, so it may only derive rows that commands keep up to date.
    pub fn on_upgrade(&mut self, upgrade: Upgrade) -> &mut Self {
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

    /// What is due in each feature. One feature's error keeps no other from its work.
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
