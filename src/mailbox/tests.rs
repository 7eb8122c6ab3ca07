//! Tests of the mailboxes alone, with no roster or store.

use std::pin::pin;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::*;

/// An ownership whose answer the test sets.
#[derive(Clone)]
struct Scripted {
    permission: Arc<Mutex<Permission>>,
    changes: watch::Sender<()>,
}

impl Scripted {
    fn set(&self, permission: Permission) {
        *lock(&self.permission) = permission;
        self.changes.send_replace(());
    }
}

impl Ownership for Scripted {
    fn permission(&self, _: &Actor) -> Permission {
        *lock(&self.permission)
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    fn end_request(&self, _: Position, _: u64) {}

    fn activity_guard(&self) -> ActivityGuard {
        TaskTracker::new().token()
    }
}

fn granted(fence: u64) -> Permission {
    Permission::Granted(crate::roster::Fences { oldest: fence, current: fence })
}

fn mailboxes(capacity: u32) -> (Arc<Mailboxes>, Scripted) {
    let permission = Arc::new(Mutex::new(granted(7)));
    let ownership = Scripted { permission, changes: watch::Sender::default() };
    (Mailboxes::new(capacity, ownership.clone(), ActiveKeys::new(10)), ownership)
}

fn is_waiting(turn: &mut (impl Future + Unpin)) -> bool {
    turn.now_or_never().is_none()
}

fn cart(key: &str) -> Actor {
    Actor { name: "cart".parse().unwrap(), key: key.as_bytes().into() }
}

fn join(mailboxes: &Arc<Mailboxes>, key: &str) -> MailboxSlot {
    mailboxes.join(&cart(key), &[], false).unwrap()
}

#[tokio::test]
async fn one_keys_requests_take_turns_in_order_and_other_keys_do_not_wait() {
    let (mailboxes, _) = mailboxes(8);
    let [mut first, mut second, mut third, mut other] = ["a", "a", "a", "b"].map(|key| join(&mailboxes, key));
    assert_eq!(first.turn().await.unwrap().fence, 7);
    let mut second_turn = Box::pin(second.turn());
    let mut third_turn = pin!(third.turn());
    assert!(is_waiting(&mut second_turn) && is_waiting(&mut third_turn));
    assert!(other.turn().await.is_some());

    drop(first);
    assert!(is_waiting(&mut third_turn));
    assert!(second_turn.await.is_some());
    assert!(is_waiting(&mut third_turn));
    drop(second);
    assert!(third_turn.await.is_some());
}

#[tokio::test]
async fn a_request_that_leaves_the_queue_blocks_nobody_and_an_empty_mailbox_is_removed() {
    let (mailboxes, _) = mailboxes(8);
    let [mut first, mut leaving, mut last] = ["a"; 3].map(|key| join(&mailboxes, key));
    first.turn().await.unwrap();
    assert!(leaving.turn().now_or_never().is_none());
    drop((leaving, first));
    assert!(last.turn().await.is_some());
    assert_eq!(mailboxes.count(), 1);
    drop(last);
    assert_eq!(mailboxes.count(), 0);
}

#[test]
fn a_full_mailbox_accepts_only_a_request_that_followed_its_key() {
    let (mailboxes, _) = mailboxes(2);
    let _running_and_two_waiting = ["a"; 3].map(|key| join(&mailboxes, key));
    assert_eq!(mailboxes.join(&cart("a"), &[], false).err(), Some(Refusal::Full));
    assert!(mailboxes.join(&cart("a"), &[], true).is_ok());
}

#[tokio::test]
async fn a_request_that_the_running_turn_waits_for_is_refused() {
    let (mailboxes, _) = mailboxes(8);
    let mut running = join(&mailboxes, "a");
    let chain = [running.turn().await.unwrap().id];
    assert_eq!(mailboxes.join(&cart("a"), &chain, false).err(), Some(Refusal::Cycle));
    assert!(mailboxes.join(&cart("b"), &chain, false).is_ok());
}

#[tokio::test]
async fn a_turn_waits_for_the_earlier_owner_and_is_reported_until_it_ends() {
    let (mailboxes, ownership) = mailboxes(8);
    ownership.set(Permission::NotYet);
    let mut slot = join(&mailboxes, "a");
    let mut turn = Box::pin(slot.turn());
    assert!(is_waiting(&mut turn));
    ownership.set(granted(9));
    assert_eq!(turn.await.unwrap().fence, 9);

    assert_eq!(mailboxes.running(), [(cart("a").position().0, 9)]);
    drop(slot);
    assert_eq!(mailboxes.running(), []);
}

#[tokio::test]
async fn a_forwarded_request_holds_up_the_queue_but_not_a_request_that_followed_the_key_back() {
    let (mailboxes, ownership) = mailboxes(8);
    let [mut forwarded, mut behind] = ["a"; 2].map(|key| join(&mailboxes, key));
    ownership.set(Permission::Denied);
    assert!(forwarded.turn().await.is_none());

    ownership.set(granted(9));
    assert!(behind.turn().now_or_never().is_none());
    let mut followed = mailboxes.join(&cart("a"), &[], true).unwrap();
    assert!(followed.turn().now_or_never().flatten().is_some());
}

#[tokio::test]
async fn a_concurrent_request_holds_its_key_until_it_is_told_to_stop_and_ends() {
    let (_, ownership) = mailboxes(8);
    let requests = ConcurrentRequests::new(ownership.clone(), ActiveKeys::new(10));
    let key = cart("a").position();
    let permit = requests.admit(&cart("a"), None).await.unwrap();
    let must_stop = |is_endless| permit.ended(is_endless).now_or_never().is_some();
    let now = runtime::Instant::now();
    assert!(requests.stop_outdated(now).is_none() && !must_stop(true));

    ownership.set(granted(8));
    assert!(requests.stop_outdated(now).is_none() && must_stop(true) && !must_stop(false));

    ownership.set(Permission::Denied);
    let deadline = requests.stop_outdated(now).unwrap();
    assert!(requests.admit(&cart("a"), None).await.is_none() && !must_stop(false));
    assert_eq!(requests.running(), [(key.0, 7)]);
    assert!(requests.stop_outdated(deadline).is_none() && must_stop(false));
    assert_eq!(requests.running(), []);
}
