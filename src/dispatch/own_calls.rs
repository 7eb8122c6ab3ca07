//! Makes Ringway's own calls, for queues and sagas. Each call is one attempt, and is not retried here.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderValue, Response, StatusCode};

use super::app_errors::AppErrors;
use super::attempts::{Sender, Target};
use super::destination::directory::Directory;
use super::destination::services::Service;
use super::destination::{Admission, subject};
use super::holder::Holders;
use super::holder::transaction::MailboxBatch;
use super::holder::turns::Arrival;
use super::plan::CurrentPlan;
use crate::config::{Name, Policy};
use crate::json::excerpt;
use crate::mailbox::Actor;
use crate::problem::{Code, Problem};
use crate::proxy::{Failure, Outbound, Reply, SendOptions};

/// Where one of Ringway's own calls goes.
#[derive(Clone, Copy)]
pub enum CallTarget<'a> {
    /// An app, with the call's key. If the route takes its key from the path or the query, that key is used
    /// instead.
    App(Option<&'a [u8]>),
    Service(&'a Name),
}

pub struct OwnCalls {
    pub plan: Arc<CurrentPlan>,
    pub directory: Arc<Directory>,
    pub sender: Arc<Sender>,
    pub holders: Arc<Holders>,
    pub app_errors: Arc<AppErrors>,
}

impl OwnCalls {
    /// Returns the actor and the role of this path's route. Fails if an outsider could forge a call to the path.
    pub fn actor_and_role(&self, path: &PathAndQuery) -> Result<(Option<Name>, Option<String>), Problem> {
        self.plan.get().routes.actor_and_role(&path.clone().into())
    }

    pub fn post(&self, path: PathAndQuery, source: &'static str, json: Bytes) -> Outbound {
        let host = self
            .directory
            .app_upstream()
            .map_or(HeaderValue::from_static("localhost"), |app| app.connector.host());
        Outbound::post(host, path, source, json)
    }

    /// Sends a queue's batch or a release to this node's app. A batch from a durable mailbox waits for its actor's turn.
    pub async fn send_to_local_app(
        &self,
        request: &mut Outbound,
        mailbox: Option<(Actor, MailboxBatch)>,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        match (mailbox, &self.directory.app) {
            (Some((actor, batch)), _) => {
                self.holders.actors.take_turn(&actor, request, Arrival::Delivered(batch), options).await
            }
            (None, Some(app)) => {
                app.send(request, Admission::Delivery, || subject::of(request, None), options).await
            }
            (None, None) => {
                Err(Failure::not_sent(Code::Unreachable, format!("{} has no app", self.directory.me)))
            }
        }
    }

    /// Checks the request as [`Self::send_once`] does, without sending it.
    pub fn validate(&self, request: &mut Outbound, to: CallTarget<'_>) -> Result<(), Problem> {
        match to {
            CallTarget::App(key) => self.plan.get().routes.resolve_own(&request.target, key).map(drop),
            CallTarget::Service(name) => self.address(name, request).map(drop),
        }
    }

    /// Sends a request where its route says, or to a service, through the breakers.
    pub async fn send_once(
        &self,
        request: &mut Outbound,
        to: CallTarget<'_>,
        timeout: Duration,
    ) -> Result<Response<Reply>, Failure> {
        let policy = Policy::once(timeout);
        match to {
            CallTarget::App(key) => {
                let plan = self.plan.get();
                let routing = plan.routes.resolve_own(&request.target, key)?;
                self.sender.send(request, Target::from(&routing), &policy, false).await
            }
            CallTarget::Service(name) => {
                let service = self.address(name, request)?;
                self.sender.send(request, Target::Service(&service), &policy, false).await
            }
        }
    }

    /// Records the app's answer to one of these calls, so that `ringway status` can quote a refusal.
    pub fn note_answer(&self, path: &str, status: StatusCode, body: &[u8]) {
        self.app_errors.note_answer(path, status, body);
    }

    /// Looks up a service, and rewrites the request to that service's address.
    fn address(&self, name: &Name, request: &mut Outbound) -> Result<Arc<Service>, Problem> {
        let unknown = || Code::BadRequest.because(format!("the config names no service {name}"));
        let service = self.plan.service(name.as_str()).ok_or_else(unknown)?;
        service.address(request, &request.target.to_string()).map(|()| service)
    }

    pub async fn is_app_ready(&self, path: &PathAndQuery, time_limit: Duration) -> bool {
        let Some(app) = self.directory.app_upstream() else { return false };
        let Ok(mut reply) = app
            .send(&Outbound::get(app.connector.host(), path.clone()), &SendOptions::within(time_limit))
            .await
        else {
            return false;
        };
        let body = if reply.status().is_client_error() {
            reply.body_mut().read_opening().await
        } else {
            Bytes::new()
        };
        self.app_errors.note_answer(path.path(), reply.status(), &body);
        reply.status() == StatusCode::OK
    }
}

/// Summarizes a reply in one line, for the record of a failed attempt.
pub fn describe_reply(status: StatusCode, body: &[u8]) -> String {
    let text = excerpt(&String::from_utf8_lossy(&body[..body.len().min(4096)]));
    format!("the answer was {}{}{text}", status.as_u16(), if text.is_empty() { "" } else { ": " })
}
