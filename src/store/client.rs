//! Gets a command or query to the store's leader, from any node, within a bounded time.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rand::seq::SliceRandom;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use super::records::Sender;
use super::wire::{Ask, Call, Kind, Shape, Told, exchange};
use super::{Context, StoreError};
use crate::peer::Stream;

/// Long enough to span an election.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(25);
const MAX_IDLE_LINKS: usize = 4;

pub struct Client(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    id: u64,
    commands_sent: u64,
    awaited: BTreeSet<u64>,
    /// The member that last answered as the leader, until it fails to.
    leader: Option<String>,
    shape: Option<Shape>,
    idle_links: HashMap<String, Vec<Stream>>,
}

impl Client {
    pub fn new() -> Self {
        Self(Mutex::new(Memory { id: rand::random(), ..Memory::default() }))
    }

    pub fn shape(&self) -> Option<Shape> {
        self.memory().shape.clone()
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().expect("no holder panics")
    }
}

impl Context {
    /// The command keeps its number however often it is resent, so it applies once.
    pub(super) async fn write(&self, machine: &str, command: Value) -> Result<(Value, u64), StoreError> {
        let sender = {
            let memory = &mut *self.client.memory();
            memory.commands_sent += 1;
            memory.awaited.insert(memory.commands_sent);
            Sender {
                client: memory.id,
                number: memory.commands_sent,
                floor: memory.awaited.first().copied().unwrap_or(0),
            }
        };
        let result = self
            .ask_leader(&Ask::Write { machine: machine.into(), command, sender }, Duration::from_secs(1))
            .await;
        self.client.memory().awaited.remove(&sender.number);
        result
    }

    /// `per_try` is how long one node may take, since a frozen leader never says that it is not one.
    pub(super) async fn ask_leader(&self, ask: &Ask, per_try: Duration) -> Result<(Value, u64), StoreError> {
        if self.store_id() == 0 {
            return Err(StoreError::Unavailable(self.trouble()));
        }
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let mut to_ask = self.likely_leaders();
            let mut asked = Vec::new();
            while let Some(name) = to_ask.pop() {
                if asked.contains(&name) {
                    continue;
                }
                match timeout_at(deadline.min(Instant::now() + per_try), self.ask(&name, ask)).await {
                    Ok(Ok(Told::Done { value, version, shape })) => {
                        let mut memory = self.client.memory();
                        (memory.leader, memory.shape) = (Some(name), Some(shape));
                        return Ok((value, version));
                    }
                    Ok(Ok(Told::DiskLow { node })) => return Err(StoreError::DiskLow(node)),
                    Ok(Ok(Told::Refused { reason })) => return Err(StoreError::Refused(reason)),
                    Ok(Ok(Told::NotLeader { hint })) => to_ask.extend(hint),
                    _ => {}
                }
                self.client.memory().leader.take_if(|leader| *leader == name);
                asked.push(name);
            }
            sleep(PAUSE).await;
        }
        Err(StoreError::Unavailable(self.trouble()))
    }

    /// The likeliest last: the last leader, and before it the voters that gossip knows of, the doubtful first.
    fn likely_leaders(&self) -> Vec<String> {
        let mut voters: Vec<_> = self
            .view
            .borrow()
            .members
            .iter()
            .filter(|member| member.profile.store.is_voter && member.state.is_live())
            .cloned()
            .collect();
        voters.shuffle(&mut rand::rng());
        voters.sort_by_key(|member| (std::cmp::Reverse(member.state), member.name == self.me));
        voters
            .iter()
            .map(|member| member.name.to_string())
            .chain(self.client.memory().leader.clone())
            .collect()
    }

    pub(super) async fn ask(&self, name: &str, ask: &Ask) -> io::Result<Told> {
        if name == self.me.as_str() {
            return self.tell(ask.clone()).await;
        }
        let idle = self.client.memory().idle_links.get_mut(name).and_then(Vec::pop);
        let mut link = match idle {
            Some(link) => link,
            None => self.connect(name).await?,
        };
        let call =
            Call { store: self.store_id(), replica: 0, kind: Some(Kind::Ask(serde_json::to_vec(ask)?)) };
        let reply = exchange(&mut link, &call)
            .await
            .inspect_err(|_| drop(self.client.memory().idle_links.remove(name)))?;
        let mut memory = self.client.memory();
        let idle = memory.idle_links.entry(name.into()).or_default();
        idle.truncate(MAX_IDLE_LINKS - 1);
        idle.push(link);
        Ok(serde_json::from_slice(&reply.told)?)
    }
}
