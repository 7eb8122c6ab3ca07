//! The commands of one lane that wait for their entry, served in turns by flow.
//!
//! A command that is still here has not been sent, so refusing it tells its caller that nothing was stored.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::store::StoreError;
use crate::store::raft::records::EncodedCommand;

/// A flow is refused once its own bytes and the whole backlog's add up to this. So one flow can take half, and
/// there is always room for a flow that has nothing waiting.
const MAX_SIZE: usize = 128 << 20;
/// What a waiting command costs beside its own bytes.
const OVERHEAD: usize = 256;

/// A command's name, and a hash of its [flow](crate::store::Command::flow).
pub type FlowId = (&'static str, u32);

pub struct Waiting {
    pub command: EncodedCommand,
    pub flow: FlowId,
    pub since: Instant,
    pub reply: oneshot::Sender<Result<Bytes, StoreError>>,
}

#[derive(Default)]
pub struct Backlog {
    /// No flow is empty.
    flows: HashMap<FlowId, Flow>,
    /// Each of `flows` once, the next to be served first.
    turns: VecDeque<FlowId>,
    size: usize,
}

#[derive(Default)]
struct Flow {
    /// Oldest first.
    commands: VecDeque<Waiting>,
    size: usize,
}

impl Waiting {
    fn cost(&self) -> usize {
        OVERHEAD + self.command.size()
    }

    pub fn answer(self, reply: Result<Bytes, StoreError>) {
        // The caller may have gone.
        let _ = self.reply.send(reply);
    }
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub fn push(&mut self, waiting: Waiting) {
        if self.size + self.flows.get(&waiting.flow).map_or(0, |flow| flow.size) > MAX_SIZE {
            return waiting.answer(Err(StoreError::Busy));
        }
        self.make_room(&waiting).push_back(waiting);
    }

    /// Returns commands that were taken and not applied to the front of their flows.
    pub fn put_back(&mut self, commands: impl DoubleEndedIterator<Item = Waiting>) {
        commands.rev().for_each(|waiting| self.make_room(&waiting).push_front(waiting));
    }

    /// The commands of the next entry. It takes no further command once it has `size` bytes or `count` commands.
    pub fn take_entry(&mut self, size: usize, count: usize) -> Vec<Waiting> {
        let (mut entry, mut taken) = (Vec::new(), 0);
        while taken < size
            && entry.len() < count
            && let Some(id) = self.turns.pop_front()
        {
            let flow = self.flows.get_mut(&id).expect("a flow with a turn has commands");
            let waiting = flow.commands.pop_front().expect("no flow is empty");
            flow.size -= waiting.cost();
            self.size -= waiting.cost();
            if flow.commands.is_empty() {
                self.flows.remove(&id);
            } else {
                self.turns.push_back(id);
            }
            taken += waiting.command.size();
            entry.push(waiting);
        }
        entry
    }

    /// Removes the commands that have waited since before this moment.
    pub fn take_older_than(&mut self, moment: Instant) -> Vec<Waiting> {
        let mut expired = Vec::new();
        self.flows.retain(|_, flow| {
            while let Some(waiting) = flow.commands.pop_front_if(|waiting| waiting.since < moment) {
                flow.size -= waiting.cost();
                self.size -= waiting.cost();
                expired.push(waiting);
            }
            !flow.commands.is_empty()
        });
        self.turns.retain(|id| self.flows.contains_key(id));
        expired
    }

    /// Counts the command, and returns the queue in which the caller must put it.
    fn make_room(&mut self, waiting: &Waiting) -> &mut VecDeque<Waiting> {
        let flow = self.flows.entry(waiting.flow).or_insert_with(|| {
            self.turns.push_back(waiting.flow);
            Flow::default()
        });
        flow.size += waiting.cost();
        self.size += waiting.cost();
        &mut flow.commands
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(
        backlog: &mut Backlog,
        flow: u32,
        name: &str,
        body: &Bytes,
    ) -> oneshot::Receiver<Result<Bytes, StoreError>> {
        let (reply, replied) = oneshot::channel();
        let command = EncodedCommand { name: name.into(), body: body.clone() };
        backlog.push(Waiting { command, flow: ("", flow), since: Instant::now(), reply });
        replied
    }

    fn names(entry: &[Waiting]) -> Vec<&str> {
        entry.iter().map(|waiting| waiting.command.name.as_str()).collect()
    }

    #[test]
    fn flows_take_turns_and_each_keeps_its_order() {
        let mut backlog = Backlog::default();
        for (flow, name) in [(1, "a1"), (1, "a2"), (1, "a3"), (2, "b1")] {
            push(&mut backlog, flow, name, &Bytes::new());
        }
        let mut entry = backlog.take_entry(usize::MAX, 3);
        assert_eq!(names(&entry), ["a1", "b1", "a2"]);
        backlog.put_back(entry.drain(1..));
        assert_eq!(names(&backlog.take_entry(usize::MAX, 9)), ["a2", "b1", "a3"]);
        assert!(backlog.is_empty() && backlog.size == 0);
    }

    #[test]
    fn a_flood_is_refused_while_another_flow_still_has_room() {
        let (mut backlog, large) = (Backlog::default(), Bytes::from(vec![0; 4 << 20]));
        let accepted = (0..40).filter(|_| push(&mut backlog, 1, "flood", &large).try_recv().is_err()).count();
        assert_eq!(accepted, 16);
        assert!(push(&mut backlog, 2, "bystander", &large).try_recv().is_err());
        let later = Instant::now() + std::time::Duration::from_secs(1);
        assert_eq!(backlog.take_older_than(later).len(), 17);
        assert!(backlog.is_empty() && backlog.size == 0);
    }
}
