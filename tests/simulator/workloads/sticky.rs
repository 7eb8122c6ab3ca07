//! Sticky routes: the ring, and the proxy's honesty about bodies.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use tokio::io::AsyncWriteExt;

use super::once::AtMostOnce;
use crate::app::{Reply, Visit, cut_off_reply, reply};
use crate::client::Call;
use crate::cluster::cluster;
use crate::host::GATEWAY_PORT;
use crate::ring::{self, Position};
use crate::runtime::net::TcpStream;
use crate::runtime::timeout;
use crate::trace::{self, HONEST_PROXY, Milestone, ONE_OWNER, check};
use crate::world::{random, wait};

#[derive(Default)]
pub struct Sticky {
    requests: AtMostOnce,
    /// For each key and epoch, the node that sent the epoch, and whether that node was a stand-in.
    epochs: RefCell<BTreeMap<(String, String), (String, bool)>>,
    /// Each key, with each pair of members in the order in which some node has preferred them for that key.
    preferences: RefCell<BTreeSet<(usize, String, String)>>,
}

/// Most bodies are small. Every twentieth is larger than a TCP window, and too large for a node to keep for a retry.
fn body_of(number: usize) -> String {
    format!("{number:09},").repeat(if number % 20 == 19 { 15_000 } else { 1 + number % 50 })
}

/// These requests are PUTs, which a node may repeat. Each repeat must have the whole body again.
fn is_repeatable(number: usize) -> bool {
    number % 4 == 1
}

/// The app breaks off its reply to these requests.
fn is_reply_cut_off(number: usize) -> bool {
    number % 13 == 12
}

impl Sticky {
    pub async fn call(&self) -> bool {
        let number = self.requests.begin();
        if number % 17 == 16 {
            abandon_upload(number).await;
            return false;
        }
        let call =
            Call::post("/sticky").header("Ringway-Key", random::within(0..=9)).header("X-Number", number);
        let method = if is_repeatable(number) { "PUT" } else { "POST" };
        let answer = call.method(method).body(body_of(number)).send().await;
        self.requests.end(number, &answer);
        if is_reply_cut_off(number) {
            check!(HONEST_PROXY, !answer.is(200), "a reply that the app broke off looks complete: {answer}");
            trace::reach_if(answer.status == 200, Milestone::BodyCutOff);
            return false;
        }
        let is_echo = answer.body.as_deref() == Some(body_of(number).as_bytes());
        check!(HONEST_PROXY, !answer.is(200) || is_echo, "the reply is not the app's: {answer}");
        answer.expect_service(&[200])
    }

    pub async fn serve(&self, visit: &Visit) -> Reply {
        let number = self.requests.run_or_repeat(visit, is_repeatable);
        check_owner(visit);
        self.check_epoch(visit);
        let body = body_of(number);
        check!(
            HONEST_PROXY,
            visit.body == body,
            "the request {number} arrived with another body, which looks complete"
        );
        visit.host.app.work().await;
        match visit.host.app.fails(visit.header("Ringway-Key")) {
            Some(status) => reply(status, ""),
            None if is_reply_cut_off(number) => cut_off_reply(visit.body.slice(..5)),
            None => reply(200, body),
        }
    }

    /// Checks that an epoch belongs to one node, and that a stand-in's epoch is never repeated.
    fn check_epoch(&self, visit: &Visit) {
        let (key, epoch) = (visit.header("Ringway-Key"), visit.header("Ringway-Epoch"));
        let sender = (visit.host.name.clone(), visit.header("Ringway-Stand-In") == "true");
        trace::reach_if(sender.1, Milestone::StandInServed);
        let earlier = self.epochs.borrow_mut().insert((key.into(), epoch.into()), sender.clone());
        let is_good =
            !epoch.is_empty() && earlier.as_ref().is_none_or(|earlier| *earlier == sender && !sender.1);
        check!(
            ONE_OWNER,
            is_good || key.is_empty(),
            "{sender:?} sent the key {key} the epoch {epoch:?} after {earlier:?}"
        );
    }

    /// Checks that all nodes, at all times, put any two members in the same order for a key. So nodes with the same
    /// members agree on the owner, and a member that joins or leaves moves no key between two others.
    pub async fn look_up_owners(&self) -> bool {
        let key = random::within(0..=2);
        let answer =
            Call::api(&cluster().any_host(), "GET", &format!("/v1/owners?key={key}&n=20")).send().await;
        let owners: Vec<String> = serde_json::from_value(answer.json["owners"].clone()).unwrap_or_default();
        let mut preferences = self.preferences.borrow_mut();
        for (place, first) in owners.iter().enumerate() {
            for second in &owners[place + 1..] {
                let is_reversed = preferences.contains(&(key, second.clone(), first.clone()));
                check!(ONE_OWNER, !is_reversed, "a node has preferred {second} to {first}, yet {answer}");
                preferences.insert((key, first.clone(), second.clone()));
            }
        }
        answer.expect_service(&[200])
    }
}

/// Checks that a request has reached its key's owner, as long as no fault has happened.
fn check_owner(visit: &Visit) {
    let key = visit.header("Ringway-Key");
    if !key.is_empty() && trace::TRACE.with_borrow(|trace| trace.faults.is_empty()) {
        let position = Position::of(key.as_bytes());
        let apps = cluster().hosts().into_iter().filter(|host| host.has_app());
        let owner = apps
            .min_by_key(|host| ring::distance(&host.name.parse().expect("the name is valid"), 1, position));
        let is_owner = owner.is_some_and(|owner| owner.machine == visit.host.machine);
        check!(ONE_OWNER, is_owner, "the key {key} reached {}, which does not own it", visit.host.name);
    }
}

/// Sends the first chunk of a request's body, and hangs up.
async fn abandon_upload(number: usize) {
    let start = format!(
        "POST /sticky HTTP/1.1\r\nHost: localhost\r\nX-Number: {number}\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n{}\r\n",
        &body_of(number)[..5]
    );
    let upload = async {
        let mut socket = TcpStream::connect(cluster().any_host().address(GATEWAY_PORT)).await?;
        socket.write_all(start.as_bytes()).await?;
        wait(random::seconds(0.001..=0.5)).await;
        std::io::Result::Ok(())
    };
    let _ = timeout(std::time::Duration::from_secs(1), upload).await;
}
