//! The commands of one lane that wait to be put in a log entry. Flows are served round-robin.
//!
//! A command in the backlog is in no entry that can still apply it, so a refusal proves that nothing was stored.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::runtime::{HashMap, Instant, scaled};
use crate::store::StoreError;
use crate::store::raft::records::EncodedCommand;

/// A command is refused when the size of its flow plus the size of the whole backlog exceeds this limit. A single flow
/// can therefore fill only half of the limit, which leaves room for the others.
const MAX_SIZE: usize = 128 << 20;
/// The bytes that are charged for each queued command, in addition to its own size.
const OVERHEAD: usize = 256;

/// A command's name, and a hash of its [flow](crate::store::Command::flow).
pub type FlowId = (&'static str, u32);

/// A command whose caller waits for the reply.
pub struct QueuedCommand {
    pub command: EncodedCommand,
    pub flow: FlowId,
    /// When the caller submitted the command.
    pub since: Instant,
    pub reply: oneshot::Sender<Result<Bytes, StoreError>>,
}

#[derive(Default)]
pub struct Backlog {
    /// The queue of each flow. No queue is empty.
    flows: HashMap<FlowId, Flow>,
    /// The order in which flows are served, with the next flow first. It holds each key of `flows` exactly once.
    round_robin: VecDeque<FlowId>,
    /// The total cost of all queued commands, in bytes.
    size: usize,
}

#[derive(Default)]
struct Flow {
    /// The flow's commands, oldest first.
    commands: VecDeque<QueuedCommand>,
    /// The total cost of `commands`, in bytes.
    size: usize,
}

impl QueuedCommand {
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
        self.round_robin.is_empty()
    }

    /// Queues a command, or replies [`StoreError::Busy`] if its flow has no room.
    pub fn push(&mut self, queued: QueuedCommand) {
        if self.size + self.flows.get(&queued.flow).map_or(0, |flow| flow.size) > scaled(MAX_SIZE) {
            return queued.answer(Err(StoreError::Busy));
        }
        self.reserve(&queued).push_back(queued);
    }

    /// Returns commands that were taken and not applied to the front of their flows.
    pub fn put_back(&mut self, commands: impl DoubleEndedIterator<Item = QueuedCommand>) {
        commands.rev().for_each(|queued| self.reserve(&queued).push_front(queued));
    }

    /// Removes the commands for the next entry, and stops once it has `max_size` bytes or `max_commands` commands.
    pub fn take_entry(&mut self, max_size: usize, max_commands: usize) -> Vec<QueuedCommand> {
        let mut entry = Vec::new();
        let mut taken = 0;
        while taken < max_size
            && entry.len() < max_commands
            && let Some(id) = self.round_robin.pop_front()
        {
            let flow = self.flows.get_mut(&id).expect("a flow with a turn has commands");
            let queued = flow.commands.pop_front().expect("no flow is empty");
            flow.size -= queued.cost();
            self.size -= queued.cost();
            if flow.commands.is_empty() {
                self.flows.remove(&id);
            } else {
                self.round_robin.push_back(id);
            }
            taken += queued.command.size();
            entry.push(queued);
        }
        entry
    }

    /// Removes the commands that have waited since before this moment.
    pub fn take_older_than(&mut self, moment: Instant) -> Vec<QueuedCommand> {
        let mut expired = Vec::new();
        self.flows.retain(|_, flow| {
            while let Some(queued) = flow.commands.pop_front_if(|queued| queued.since < moment) {
                flow.size -= queued.cost();
                self.size -= queued.cost();
                expired.push(queued);
            }
            !flow.commands.is_empty()
        });
        self.round_robin.retain(|id| self.flows.contains_key(id));
        expired
    }

    /// Adds the command's cost to the sizes, and returns the queue in which the caller must put the command.
    fn reserve(&mut self, queued: &QueuedCommand) -> &mut VecDeque<QueuedCommand> {
        let flow = self.flows.entry(queued.flow).or_insert_with(|| {
            self.round_robin.push_back(queued.flow);
            Flow::default()
        });
        flow.size += queued.cost();
        self.size += queued.cost();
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
        backlog.push(QueuedCommand { command, flow: ("", flow), since: Instant::now(), reply });
        replied
    }

    fn names(entry: &[QueuedCommand]) -> Vec<&str> {
        entry.iter().map(|queued| queued.command.name.as_str()).collect()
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
        let mut backlog = Backlog::default();
        let large = Bytes::from(vec![0; 4 << 20]);
        let accepted = (0..40).filter(|_| push(&mut backlog, 1, "flood", &large).try_recv().is_err()).count();
        assert_eq!(accepted, 16);
        assert!(push(&mut backlog, 2, "bystander", &large).try_recv().is_err());
        let later = Instant::now() + std::time::Duration::from_secs(1);
        assert_eq!(backlog.take_older_than(later).len(), 17);
        assert!(backlog.is_empty() && backlog.size == 0);
    }
}
