//! How the leader takes clients' writes into the log.
//!
//! - A write is appended once, however often its client asks about it or sends it again.
//! - Bulk data is admitted only as fast as it is applied and saved, so that no renewal or small write waits behind a
//!   long stretch of it. A write that is not admitted in time is refused, and never reaches the log.
//! - While small writes come too, bulk data gets the log for at most half of the time.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::records::{EncodedCommand, EntryId, Proposal};
use super::replica::Replica;
use super::wire::{ClientResponse, Lane, Write};
use crate::store::client::COMMIT_TIMEOUT;
use crate::store::client::writes::BULK_SIZE;
use crate::store::{StoreError, encode};

/// With the rest of its entry, a command must fit a file of the journal.
const MAX_COMMAND_SIZE: usize = 12 << 20;
/// Bulk data that is proposed and not yet applied. A larger entry goes alone.
const BULK_IN_FLIGHT: usize = 2 << 20;
/// The longest that bulk data leaves the log to small writes after one entry.
const MAX_REST: Duration = Duration::from_secs(1);
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(3);
/// After this long the client is told that its write is pending, so that it can tell a slow leader from a dead one.
const PENDING_AFTER: Duration = Duration::from_millis(400);

pub struct Proposals {
    /// Each client's latest write.
    latest: Mutex<HashMap<u64, Proposed>>,
    bulk: Arc<Semaphore>,
    /// How many writes have come that were not bulk data.
    small_writes: AtomicU64,
}

struct Proposed {
    number: u64,
    began: Instant,
    /// `None` if this replica did not lead, or stopped leading before the write was applied.
    outcome: Shared<BoxFuture<'static, Option<ClientResponse>>>,
}

impl Default for Proposals {
    fn default() -> Self {
        Self {
            latest: Mutex::default(),
            bulk: Semaphore::new(BULK_IN_FLIGHT).into(),
            small_writes: AtomicU64::new(0),
        }
    }
}

impl Proposals {
    /// Forgets the writes whose clients have given up by now.
    pub fn forget_old(&self) {
        self.latest().retain(|_, proposed| proposed.began.elapsed() < 2 * COMMIT_TIMEOUT);
    }

    /// `None` if this replica knows of no such write.
    pub async fn outcome(&self, sender: EntryId) -> Option<ClientResponse> {
        let outcome =
            self.latest().get(&sender.client).filter(|it| it.number == sender.number)?.outcome.clone();
        timeout(PENDING_AFTER, outcome).await.unwrap_or(Some(ClientResponse::Pending))
    }

    fn latest(&self) -> MutexGuard<'_, HashMap<u64, Proposed>> {
        self.latest.lock().expect("no holder panics")
    }
}

impl Proposed {
    /// Whether a write with this number needs no new proposal.
    fn covers(&self, number: u64) -> bool {
        let may_be_written = matches!(self.outcome.peek(), None | Some(Some(ClientResponse::Written(_))));
        self.number > number || (self.number == number && may_be_written)
    }
}

impl Replica {
    /// `None` if this replica does not lead.
    pub async fn write(self: &Arc<Self>, write: Write) -> Option<ClientResponse> {
        let sender = write.sender;
        if !self.proposals.latest().get(&sender.client).is_some_and(|earlier| earlier.covers(sender.number)) {
            // A task of its own carries the write on when the client's link breaks.
            let proposing = timeout(COMMIT_TIMEOUT, self.clone().admit_and_propose(write));
            let task = tokio::spawn(self.stopped.clone().run_until_cancelled_owned(proposing));
            let outcome = task.map(|ended| ended.ok()??.ok()?).boxed().shared();
            let proposed = Proposed { number: sender.number, began: Instant::now(), outcome };
            self.proposals.latest().insert(sender.client, proposed);
        }
        self.proposals.outcome(sender).await
    }

    async fn admit_and_propose(self: Arc<Self>, write: Write) -> Option<ClientResponse> {
        let (size, Proposals { bulk, small_writes, .. }) = (write.size(), &self.proposals);
        if write.lane == Lane::Urgent || size <= BULK_SIZE {
            small_writes.fetch_add(1, Relaxed);
            return self.propose_write(write).await;
        }
        let admission = async {
            let permit = bulk.clone().acquire_many_owned(size.min(BULK_IN_FLIGHT) as u32).await;
            self.state.until_room().await;
            permit
        };
        let Ok(permit) = timeout(ADMISSION_TIMEOUT, admission).await else {
            return Some(ClientResponse::Refused(StoreError::Busy));
        };
        let (began, small_writes_before) = (Instant::now(), small_writes.load(Relaxed));
        let response = self.propose_write(write).await;
        if small_writes.load(Relaxed) > small_writes_before {
            // A small write has waited behind this entry, so the entry keeps its place for as long again.
            tokio::spawn(sleep(began.elapsed().min(MAX_REST)).map(|()| drop(permit)));
        }
        response
    }

    async fn propose_write(&self, write: Write) -> Option<ClientResponse> {
        let Write { mut commands, sender, abandoned, .. } = write;
        let low_on_disk = self.voter_low_on_disk();
        for command in &mut commands {
            if let Some(refusal) = self.refusal_of(command, low_on_disk.as_deref()) {
                *command = EncodedCommand { name: EncodedCommand::REFUSED.into(), body: encode(&refusal) };
            }
        }
        let proposal = Proposal { commands, sender: Some(sender), abandoned, ..Proposal::default() };
        self.propose(proposal).await.map(ClientResponse::Written)
    }

    /// `low_on_disk` names a voter that has too little free space.
    fn refusal_of(&self, command: &EncodedCommand, low_on_disk: Option<&str>) -> Option<StoreError> {
        match self.machines.command_named(&command.name).and_then(|it| (it.validate)(&command.body)) {
            Err(error) => {
                Some(StoreError::Refused(format!("the store's leader does not know this command: {error}")))
            }
            Ok(_) if command.body.len() > MAX_COMMAND_SIZE => {
                Some(StoreError::Refused("this is too large to store".into()))
            }
            Ok(adds_data) => low_on_disk.filter(|_| adds_data).map(|node| StoreError::DiskLow(node.into())),
        }
    }
}
