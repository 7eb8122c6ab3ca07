//! Gets a command or query to the store's leader, from any node, within a bounded time.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use rand::seq::SliceRandom;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::line::Line;
use super::records::{Order, Sender};
use super::wire::{Ask, Read, Shape, Told};
use super::{Context, StoreError};

/// Long enough to span an election.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(25);
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// An entry takes no further command once it is this large.
const ENTRY_SIZE: usize = 512 * 1024;
const ENTRY_COMMANDS: usize = 1000;

#[derive(Default)]
pub struct Client {
    /// The member that last answered as the leader, until it fails to.
    leader: watch::Sender<Option<String>>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    shape: Option<Shape>,
    /// By member, and whether it is the line for urgent asks.
    lines: HashMap<(String, bool), Line>,
}

/// A command that waits for its entry.
pub struct Write {
    pub command: Order,
    pub since: Instant,
    pub reply: oneshot::Sender<Result<Bytes, StoreError>>,
}

impl Client {
    pub fn shape(&self) -> Option<Shape> {
        self.memory().shape.clone()
    }

    pub fn leader(&self) -> Option<String> {
        self.leader.borrow().clone()
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("no holder panics")
    }

    fn note_leader(&self, name: &str) {
        if self.leader.borrow().as_deref() != Some(name) {
            self.leader.send_replace(Some(name.into()));
        }
    }
}

impl Context {
    /// Sends one entry at a time, with all the commands that came meanwhile. So they apply in the order
    /// given, and share one sync. An entry keeps its number however often it is resent, so it applies once.
    pub(super) async fn send_writes(self: Arc<Self>, mut queue: mpsc::UnboundedReceiver<Write>) {
        let client = rand::random();
        for number in 1.. {
            let (mut commands, mut waiting, mut size) = (Vec::new(), Vec::new(), 0);
            let mut next = queue.recv().await;
            let Some(mut since) = next.as_ref().map(|first| first.since) else { return };
            while let Some(Write { command, reply, since: latest }) = next {
                since = latest;
                size += command.body.len();
                commands.push(command);
                waiting.push(reply);
                next = (size < ENTRY_SIZE && commands.len() < ENTRY_COMMANDS)
                    .then(|| queue.try_recv().ok())
                    .flatten();
            }
            let ask = Ask::Write { commands, sender: Sender { client, number, floor: number } };
            let replies = match self.ask_leader(&ask, WRITE_TIMEOUT, since).await {
                Ok(Told::Written(replies)) => replies,
                Ok(_) => Vec::new(),
                Err(error) => vec![Err(error); waiting.len()],
            };
            waiting.into_iter().zip(replies).for_each(|(waiter, reply)| drop(waiter.send(reply)));
        }
    }

    /// `per_try` is how long one node may take, since a frozen leader never says that it is not one.
    pub(super) async fn ask_leader(
        self: &Arc<Self>,
        ask: &Ask,
        per_try: Duration,
        since: Instant,
    ) -> Result<Told, StoreError> {
        let wait = if let Ask::Read(read) = ask { read.wait } else { Duration::ZERO };
        let deadline = since + PATIENCE;
        while self.store_id() != 0 && Instant::now() < deadline {
            let known = self.client.leader();
            let (mut to_ask, mut asked) =
                (known.map_or_else(|| self.likely_leaders(), |known| vec![known]), Vec::new());
            while let Some(name) = to_ask.pop() {
                if asked.contains(&name) {
                    continue;
                }
                let mut leader = self.client.leader.subscribe();
                let told = tokio::select! {
                    biased;
                    told = timeout_at(deadline.min(Instant::now() + per_try) + wait, self.ask(&name, ask)) => told,
                    _ = leader.wait_for(|leader| leader.as_ref().is_some_and(|leader| *leader != name)) => break,
                };
                match told {
                    Ok(Ok(Told::Refused { reason })) => return Err(StoreError::Refused(reason)),
                    Ok(Ok(Told::NotLeader { hint })) => to_ask.extend(hint),
                    Ok(Ok(mut told)) => {
                        if let Told::Done { shape: shape @ Some(_), .. } = &mut told {
                            self.client.memory().shape = shape.take();
                        }
                        // A leader that has been deposed may not know it.
                        if !matches!(ask, Ask::Read(Read { may_be_stale: true, .. })) {
                            self.client.note_leader(&name);
                        }
                        return Ok(told);
                    }
                    Ok(Err(_)) => {}
                    Err(_) => drop(self.client.memory().lines.remove(&(name.clone(), is_urgent(ask)))),
                }
                self.client
                    .leader
                    .send_if_modified(|leader| leader.take_if(|leader| *leader == name).is_some());
                asked.push(name);
                if to_ask.is_empty() && asked.len() == 1 {
                    to_ask = self.likely_leaders();
                }
            }
            sleep(PAUSE).await;
        }
        Err(StoreError::Unavailable(self.trouble()))
    }

    /// The voters that gossip knows of, the likeliest last.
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
        voters.iter().map(|member| member.name.to_string()).collect()
    }

    pub(super) async fn ask(self: &Arc<Self>, name: &str, ask: &Ask) -> io::Result<Told> {
        if name == self.me.as_str() {
            return self.tell(ask.clone()).await;
        }
        let told = {
            let lines = &mut self.client.memory().lines;
            lines.retain(|_, line| !line.is_broken());
            let line = lines.entry((name.into(), is_urgent(ask)));
            line.or_insert_with(|| Line::open(self.clone(), name.into())).ask(ask.clone())
        };
        told.await.map_err(io::Error::other)
    }
}

fn is_urgent(ask: &Ask) -> bool {
    matches!(ask, Ask::Read(Read { is_urgent: true, .. }))
}
