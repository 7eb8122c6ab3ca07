//! Tells another node about some of its keys.
//!
//! A [`Notice`] names arcs of the ring, and is sent in the background. Arcs that are owed at the same time share a notice.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::directory::Directory;
use super::{Destination, Kind};
use crate::proxy::{Failure, Outbound, SendOptions, headers};
use crate::ring::Position;
use crate::runtime::{self, sleep};

/// The header that asks a node to stop caching a key's state. It holds the node's session and the key's position.
pub const RINGWAY_STOP_CACHING: HeaderName = HeaderName::from_static("ringway-stop-caching");
const ARCS_PER_NOTICE: usize = 2000;
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// The pause after each notice, in which the next notice gathers its arcs.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Notice {
    /// The sender has stood in for keys in these arcs.
    StoodIn,
    /// Requests are waiting on the sender until the receiver has released the keys in these arcs.
    Waiting,
}

/// The arcs that one member is owed, for each kind of notice. A set is `None` while no task is sending it.
#[derive(Default)]
pub struct OwedNotices([Mutex<Option<BTreeSet<u32>>>; 2]);

impl Notice {
    /// The header that makes a request a notice of this kind, and lists the arcs' numbers.
    fn header(self) -> HeaderName {
        HeaderName::from_static(match self {
            Self::StoodIn => "ringway-stood-in",
            Self::Waiting => "ringway-waiting-for",
        })
    }

    /// Returns the arcs if the request is a notice of this kind.
    pub fn read(self, request: &HeaderMap) -> Option<impl Iterator<Item = u32>> {
        let arcs = headers::elements(request, &self.header())
            .filter_map(|text| str::from_utf8(text).ok()?.parse().ok());
        request.contains_key(self.header()).then_some(arcs)
    }
}

impl Destination {
    /// Sends a peer a request that consists of one header, and that the peer handles itself.
    pub async fn tell(&self, name: HeaderName, value: HeaderValue) -> Result<(), Failure> {
        let mut request =
            Outbound::get(self.upstream.connector.host(), PathAndQuery::from_static("/_ringway"));
        request.headers.insert(name, value);
        self.upstream.send(&request, &SendOptions::within(TIME_LIMIT)).await.map(drop)
    }
}

impl Directory {
    /// Asks `node` to stop answering reads of the key from memory. Returns whether that node, in this session, has.
    pub async fn stop_caching(&self, node: &str, session: u64, key: Position) -> bool {
        let Some(peer) = self.topology().destination(node).filter(|found| found.kind == Kind::Peer).cloned()
        else {
            return false;
        };
        peer.tell(RINGWAY_STOP_CACHING, format!("{session} {}", key.0).try_into().expect("digits"))
            .await
            .is_ok()
    }

    pub fn notify(self: &Arc<Self>, to: &Arc<Destination>, notice: Notice, arc: u32) {
        let mut owed = to.owed_notices.lock(notice);
        if owed.is_none() {
            runtime::spawn(self.clone().keep_notifying(to.clone(), notice));
        }
        owed.get_or_insert_default().insert(arc);
    }

    /// Sends notices until none is owed or the member has gone.
    async fn keep_notifying(self: Arc<Self>, to: Arc<Destination>, notice: Notice) {
        let is_known =
            || self.topology().destination(to.name.as_str()).is_some_and(|known| Arc::ptr_eq(known, &to));
        while let Some(arcs) = to.owed_notices.take_some(notice).filter(|_| is_known()) {
            let list = Vec::from_iter(arcs.iter().map(u32::to_string)).join(",");
            if to.tell(notice.header(), list.try_into().expect("digits and commas")).await.is_err() {
                to.owed_notices.lock(notice).get_or_insert_default().extend(arcs);
            }
            sleep(PAUSE).await;
        }
    }
}

impl OwedNotices {
    /// Takes the arcs for the next notice. If there are none, it records that the sending task has ended.
    fn take_some(&self, notice: Notice) -> Option<Vec<u32>> {
        let mut owed = self.lock(notice);
        owed.take_if(|arcs| arcs.is_empty());
        owed.as_mut().map(|arcs| std::iter::from_fn(|| arcs.pop_first()).take(ARCS_PER_NOTICE).collect())
    }

    fn lock(&self, notice: Notice) -> MutexGuard<'_, Option<BTreeSet<u32>>> {
        self.0[notice as usize].lock().expect("no holder panics")
    }
}
