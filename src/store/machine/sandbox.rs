//! Runs state machines in tests, without Raft or a disk, on a clock that the test advances.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;

use super::rows::Visit;
use super::timers;
use crate::runtime::Instant;
use crate::store::raft::records::EncodedCommand;
use crate::store::{ApplyContext, Command, LeaderTerm, Machines, Query, Rows, RowsMut, decode, encode};

pub struct Sandbox {
    pub rows: BTreeMap<String, Bytes>,
    /// The current log time and fence, from which each command gets its context.
    pub context: ApplyContext,
    machines: Machines,
}

impl Sandbox {
    /// Makes a sandbox with the state machines that the given functions register.
    pub fn with(features: &[fn(&mut Machines)]) -> Self {
        let mut machines = Machines::default();
        features.iter().for_each(|register| register(&mut machines));
        Self {
            rows: BTreeMap::new(),
            context: ApplyContext { disk_room: Some(u64::MAX), ..ApplyContext::default() },
            machines,
        }
    }

    pub fn apply<C: Command>(&mut self, command: C) -> C::Reply {
        self.context.fence += 1;
        decode(&self.apply_encoded(&EncodedCommand::of(&command))).unwrap()
    }

    fn apply_encoded(&mut self, EncodedCommand { name, body }: &EncodedCommand) -> Bytes {
        let apply = self.machines.command_named(name).unwrap().apply;
        apply(body, &mut self.rows, self.context).unwrap()
    }

    pub fn answer<Q: Query>(&self, query: Q) -> Q::Answer {
        let answer = &self.machines.query_named(Q::NAME).unwrap().answer;
        let encoded = answer(&encode(&query), &self.rows, self.leader_term()).unwrap();
        decode(&encoded).unwrap()
    }

    pub fn current<W: super::watch::Watched>(&self) -> W::Value {
        self.answer(super::watch::Watch::<W>::since(None)).unwrap().1
    }

    /// Advances the clock, and then runs timers and due commands until nothing more is due.
    pub fn pass(&mut self, milliseconds: u64) {
        self.context.now += milliseconds;
        self.context.wall += milliseconds;
        loop {
            self.context.fence += 1;
            for key in timers::due(&self.rows, self.context.now).unwrap() {
                if let Some(timer) = timers::take(&mut self.rows, &key).unwrap() {
                    self.apply_encoded(&timer);
                }
            }
            let due = self.machines.all_due(&self.rows, self.leader_term());
            let due: Vec<_> = due.into_iter().flat_map(Result::unwrap).collect();
            due.iter().for_each(|command| drop(self.apply_encoded(command)));
            if due.is_empty() && timers::earliest(&self.rows).unwrap().is_none_or(|at| at > self.context.now)
            {
                return;
            }
        }
    }

    fn leader_term(&self) -> LeaderTerm {
        LeaderTerm { term: 1, now: Instant::now(), context: self.context }
    }
}

impl Rows for BTreeMap<String, Bytes> {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        Ok(self.get(key).cloned())
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        for (key, row) in self.range(from.to_string()..) {
            if !key.starts_with(prefix) || !visit(key, row)? {
                break;
            }
        }
        Ok(())
    }
}

impl RowsMut for BTreeMap<String, Bytes> {
    fn write(&mut self, key: String, value: Option<Bytes>) {
        self.remove(&key);
        self.extend(value.map(|value| (key, value)));
    }
}
