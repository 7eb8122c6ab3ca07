//! How the leader admits clients' writes to the log.
//!
//! - A resent write is not appended while this leader remembers it. After a failover it may be appended again, and
//!   `machine::apply` skips the duplicate.
//! - Bulk data is admitted only as fast as it is applied and saved, so that no session renewal or small write waits
//!   behind much bulk data. A write that is not admitted in time is refused, and never reaches the log.
//! - Many small commands can add up to a large entry. Such an entry is limited too, but does not queue behind bulk data.
//! - While small writes are also arriving, bulk data gets the log for at most half of the time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::Semaphore;

use super::records::{EncodedCommand, EntryId, Proposal};
use super::replica::Replica;
use super::wire::{ClientResponse, Lane, Write};
use crate::runtime::{self, HashMap, Instant, scaled, sleep, timeout};
use crate::store::client::COMMIT_TIMEOUT;
use crate::store::client::writes::BULK_SIZE;
use crate::store::{StoreError, encode};

/// The limit on one command. The command and the rest of its entry must fit in one file of the journal.
const MAX_COMMAND_SIZE: usize = 12 << 20;
/// The limit on the bytes of bulk data that are proposed and not yet applied. A larger entry is admitted alone.
const BULK_IN_FLIGHT: usize = 2 << 20;
/// The longest that a bulk entry keeps its permits after it is applied, to leave the log to small writes.
const MAX_BULK_PAUSE: Duration = Duration::from_secs(1);
/// How long a bulk write waits to be admitted before it is refused.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(3);
/// After this long the client is told that its write is pending, so that it can tell a slow leader from a dead one.
const PENDING_AFTER: Duration = Duration::from_millis(400);

/// The leader's record of clients' recent writes, and its admission control for bulk data.
pub struct Proposals {
    /// Each client's latest write.
    latest: Mutex<HashMap<u64, Proposed>>,
    /// One permit for each byte of [`BULK_IN_FLIGHT`].
    bulk: Arc<Semaphore>,
    /// The same number of permits, for large entries of small commands.
    batched: Arc<Semaphore>,
    /// The number of small or urgent writes that have arrived.
    small_writes: AtomicU64,
}

struct Proposed {
    /// The write's [`EntryId::number`].
    number: u64,
    began: Instant,
    /// The response to the write. It is `None` if the write timed out, or if this replica lost the leadership first.
    outcome: Shared<BoxFuture<'static, Option<ClientResponse>>>,
}

impl Default for Proposals {
    fn default() -> Self {
        Self {
            latest: Mutex::default(),
            bulk: Semaphore::new(scaled(BULK_IN_FLIGHT)).into(),
            batched: Semaphore::new(scaled(BULK_IN_FLIGHT)).into(),
            small_writes: AtomicU64::new(0),
        }
    }
}

impl Proposals {
    /// Forgets the writes whose clients have given up by now.
    pub fn forget_old(&self) {
        self.latest().retain(|_, proposed| proposed.began.elapsed() < 2 * COMMIT_TIMEOUT);
    }

    /// Waits briefly for a write's outcome, and otherwise answers `Pending`. Returns `None` if this replica does not
    /// know the write, or could not commit it.
    pub async fn outcome(&self, sender: EntryId) -> Option<ClientResponse> {
        let outcome = self
            .latest()
            .get(&sender.client)
            .filter(|proposed| proposed.number == sender.number)?
            .outcome
            .clone();
        timeout(PENDING_AFTER, outcome).await.unwrap_or(Some(ClientResponse::Pending))
    }

    fn latest(&self) -> MutexGuard<'_, HashMap<u64, Proposed>> {
        self.latest.lock().expect("no holder panics")
    }
}

impl Proposed {
    /// Whether a write with this number must not be proposed: it is older than this write, or it is this write and has
    /// not failed.
    fn covers(&self, number: u64) -> bool {
        let may_be_written = matches!(self.outcome.peek(), None | Some(Some(ClientResponse::Written(_))));
        self.number > number || (self.number == number && may_be_written)
    }
}

impl Replica {
    /// Proposes a write unless it is a duplicate, and waits briefly for its outcome. Returns `None` if this replica is
    /// not the leader.
    pub async fn write(self: &Arc<Self>, write: Write) -> Option<ClientResponse> {
        let sender = write.sender;
        if !self.proposals.latest().get(&sender.client).is_some_and(|earlier| earlier.covers(sender.number)) {
            // The write runs in its own task, so that it continues if the client's link breaks.
            let proposing = timeout(COMMIT_TIMEOUT, self.clone().admit_and_propose(write));
            let task = runtime::spawn(self.stopped.clone().run_until_cancelled_owned(proposing));
            let outcome = task.map(|ended| ended.ok()??.ok()?).boxed().shared();
            let proposed = Proposed { number: sender.number, began: Instant::now(), outcome };
            self.proposals.latest().insert(sender.client, proposed);
        }
        self.proposals.outcome(sender).await
    }

    async fn admit_and_propose(self: Arc<Self>, write: Write) -> Option<ClientResponse> {
        let size = write.size();
        let Proposals { bulk, batched, small_writes, .. } = &self.proposals;
        if write.lane == Lane::Urgent || size <= scaled(BULK_SIZE) {
            small_writes.fetch_add(1, Relaxed);
            return self.propose_write(write).await;
        }
        let lane = write.lane;
        let permits = if lane == Lane::Bulk { bulk } else { batched };
        let admission = async {
            let permit = permits.clone().acquire_many_owned(size.min(scaled(BULK_IN_FLIGHT)) as u32).await;
            self.state.until_room(lane).await;
            permit
        };
        let Ok(permit) = timeout(ADMISSION_TIMEOUT, admission).await else {
            return Some(ClientResponse::Refused(StoreError::Busy));
        };
        let began = Instant::now();
        let small_writes_before = small_writes.load(Relaxed);
        let response = self.propose_write(write).await;
        if lane == Lane::Bulk && small_writes.load(Relaxed) > small_writes_before {
            // A small write arrived behind this entry. Holding the permits for as long again keeps bulk data to half of
            // the time.
            runtime::spawn(sleep(began.elapsed().min(MAX_BULK_PAUSE)).map(|()| drop(permit)));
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

    /// Validates a command, and returns the error if the leader must refuse it. `low_on_disk` names a voter that has
    /// too little free space.
    fn refusal_of(&self, command: &EncodedCommand, low_on_disk: Option<&str>) -> Option<StoreError> {
        match self
            .machines
            .command_named(&command.name)
            .and_then(|registered| (registered.validate)(&command.body))
        {
            Err(error) => {
                Some(StoreError::Refused(format!("the store's leader does not know this command: {error}")))
            }
            Ok(_) if command.body.len() > scaled(MAX_COMMAND_SIZE) => {
                Some(StoreError::Refused("this is too large to store".into()))
            }
            Ok(adds_data) => low_on_disk.filter(|_| adds_data).map(|node| StoreError::DiskLow(node.into())),
        }
    }
}
