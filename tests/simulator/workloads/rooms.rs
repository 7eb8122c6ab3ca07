//! Rooms that the app keeps in memory, and saves only when they are released.
//!
//! An acknowledged message may be lost only if its app or its node's session ended, or if the node has counted a key
//! as not released.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::json;

use super::actors::Actors;
use crate::app::{Reply, Visit, reply};
use crate::client::Call;
use crate::cluster::cluster;
use crate::host::Host;
use crate::plan::Opening;
use crate::runtime;
use crate::trace::{self, Milestone, NOTHING_DROPPED, check};
use crate::world::{Process, random};

pub const ROUTES: &str = r#"
    [routes.room]
    path = "/room/{id}"
    key = "path:id"
    mode = "actor"
    on_release = "/internal/release"
    release_after = "2s"
"#;

#[derive(Default)]
pub struct Rooms {
    next_number: Cell<u64>,
    /// The rooms in each app's memory.
    memories: RefCell<BTreeMap<(Option<Process>, String), Room>>,
    /// The messages that apps have taken, by room and number.
    messages: RefCell<BTreeMap<String, BTreeMap<u64, Message>>>,
}

struct Room {
    fence: u64,
    messages: BTreeSet<u64>,
    /// A released room is kept only to answer a repeat of the release.
    is_released: bool,
}

#[derive(Clone)]
struct Message {
    host: Rc<Host>,
    app: Option<Process>,
    session: Option<u64>,
    is_acknowledged: bool,
}

impl Rooms {
    pub async fn call(&self) -> bool {
        let last_key = if cluster().plan.opening == Opening::Flood { 31 } else { 5 };
        let (key, number) = (format!("r{}", random::within(0..=last_key)), self.next_number.get());
        self.next_number.set(number + 1);
        let answer = Call::post(&format!("/room/{key}")).body(number).send().await;
        if let Some(message) = self.messages.borrow_mut().get_mut(&key).and_then(|room| room.get_mut(&number))
        {
            message.is_acknowledged = answer.is(200);
        }
        answer.expect_service(&[200])
    }

    pub async fn serve(&self, visit: &Visit, actors: &Actors) -> Reply {
        let (key, host, fence) = (&visit.subject, &visit.host, visit.fence());
        let _turn = actors.begin_turn(key, visit);
        let (id, session) = ((host.app.process(), key.clone()), host.session());
        if !self.memories.borrow().get(&id).is_some_and(|room| room.fence >= fence && !room.is_released) {
            let Some(messages) = self.load(host, key).await else { return reply(500, "") };
            let mut memories = self.memories.borrow_mut();
            if !visit.closed.is_cancelled() && memories.get(&id).is_none_or(|room| room.fence <= fence) {
                memories.insert(id.clone(), Room { fence, messages, is_released: false });
            }
        }
        host.app.work().await;
        let mut memories = self.memories.borrow_mut();
        let Some(room) = memories.get_mut(&id).filter(|room| room.fence == fence && !room.is_released) else {
            return reply(500, "");
        };
        let number = visit.json().as_u64().unwrap_or_default();
        room.messages.insert(number);
        let message = Message { host: host.clone(), app: id.0, session, is_acknowledged: false };
        self.messages.borrow_mut().entry(key.clone()).or_default().insert(number, message);
        reply(200, "")
    }

    /// Reads a room's messages from the store, and checks that none is missing without a cause.
    async fn load(&self, host: &Rc<Host>, key: &str) -> Option<BTreeSet<u64>> {
        let mut expected = self.messages.borrow().get(key).cloned().unwrap_or_default();
        let answer = Call::api(host, "GET", &format!("/v1/actors/room/{key}")).send().await;
        let saved: BTreeSet<u64> = answer
            .is(200)
            .then(|| serde_json::from_value(answer.json["state"].clone()).unwrap_or_default())?;
        let has_moved =
            |number| expected.get(number).is_some_and(|message| message.host.machine != host.machine);
        trace::reach_if(saved.last().is_some_and(has_moved), Milestone::ReleasedStateMoved);
        expected.retain(|number, message| message.is_acknowledged && !saved.contains(number));
        for (number, message) in expected {
            // The other node may be frozen, and this request must not wait for it.
            let key_name = key.to_owned();
            runtime::spawn(async move {
                let node = &message.host.name;
                check!(
                    NOTHING_DROPPED,
                    message.may_be_lost().await,
                    "{node} lost the message {number} of {key_name}"
                );
            });
            self.messages.borrow_mut().entry(key.into()).or_default().remove(&number);
        }
        Some(saved)
    }

    pub async fn serve_release(&self, visit: &Visit) -> Reply {
        let app = visit.host.app.process();
        visit.host.app.work().await;
        let release = visit.json();
        trace::reach_if(release["reason"] == "idle", Milestone::IdleKeyReleased);
        let mut states = BTreeMap::new();
        for entry in release["keys"].as_array().into_iter().flatten().filter(|_| !visit.closed.is_cancelled())
        {
            let key = entry["key"].as_str().unwrap_or_default();
            let mut memories = self.memories.borrow_mut();
            if let Some(room) =
                memories.get_mut(&(app, key.into())).filter(|room| entry["fence"] == room.fence)
            {
                room.is_released = true;
                states.insert(key, room.messages.clone());
            }
        }
        reply(200, json!({ "states": states }))
    }
}

impl Message {
    async fn may_be_lost(&self) -> bool {
        let metrics = Call::api(&self.host, "GET", "/metrics").send().await;
        let counts = |line: &str| line.contains("not_released") && !line.ends_with(" 0");
        let has_counted_loss =
            metrics.body.is_none_or(|text| String::from_utf8_lossy(&text).lines().any(counts));
        has_counted_loss
            || self.session.is_none()
            || self.host.session() != self.session
            || self.host.app.process() != self.app
    }
}
