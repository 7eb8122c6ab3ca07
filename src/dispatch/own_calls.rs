//! The calls that Ringway itself makes to the app, for queues and sagas. Each is one attempt.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderValue, Response, StatusCode};

use super::destination::subject;
use super::holder::turns::Arrival;
use super::{Admission, Dispatcher, RoutePolicy, Service, Target};
use crate::config::{Name, Policy};
use crate::json::excerpt;
use crate::mailbox::Actor;
use crate::problem::{Code, Problem};
use crate::proxy::{Failure, Outbound, Reply};

const MAX_PATH_SIZE: usize = 2048;

#[derive(Clone, Copy)]
pub enum Addressee<'a> {
    /// With the key, unless the route finds one in the path.
    App(Option<&'a [u8]>),
    Service(&'a Name),
}

impl Dispatcher {
    /// The actor or role that a call to this path must go through. Refuses a path that is open to forgery.
    pub fn actor_and_role(&self, path: &PathAndQuery) -> Result<(Option<Name>, Option<String>), Problem> {
        self.plan.load().routes.actor_and_role(&path.clone().into())
    }

    pub fn post(&self, path: PathAndQuery, source: &'static str, json: Bytes) -> Outbound {
        let host = self.app().map_or(HeaderValue::from_static("localhost"), |app| app.connector.host());
        Outbound::post(host, path, source, json)
    }

    /// Gives a queue's batch to this node's app, in the actor's turn if it has one.
    pub async fn send_here(
        &self,
        request: &mut Outbound,
        actor: Option<&Actor>,
        time_limit: Duration,
    ) -> Result<Response<Reply>, Failure> {
        match (actor, &self.directory.app) {
            (Some(actor), _) => self.take_turn(actor, request, Arrival::Delivered, time_limit).await,
            (None, Some(app)) => {
                app.send(request, Admission::Delivery, || subject::of(request, None), time_limit).await
            }
            (None, None) => {
                Err(Failure::not_sent(Code::Unreachable, format!("{} has no app", self.directory.me)))
            }
        }
    }

    /// Refuses what [`Self::send_once`] would refuse before sending.
    pub fn validate(&self, request: &mut Outbound, to: Addressee<'_>) -> Result<(), Problem> {
        match to {
            Addressee::App(key) => self.plan.load().routes.resolve_own(&request.target, key).map(drop),
            Addressee::Service(name) => self.address(name, request).map(drop),
        }
    }

    /// Sends a request where its route says, or to a service, through the breakers.
    pub async fn send_once(
        &self,
        request: &mut Outbound,
        to: Addressee<'_>,
        timeout: Duration,
    ) -> Result<Response<Reply>, Failure> {
        let (plan, route_policy) = (self.plan.load_full(), RoutePolicy::new(Policy::once(timeout), false));
        match to {
            Addressee::App(key) => {
                self.send(
                    request,
                    Target::from(&plan.routes.resolve_own(&request.target, key)?),
                    &route_policy,
                )
                .await
            }
            Addressee::Service(name) => {
                let service = self.address(name, request)?;
                self.send(request, Target::Service(&service), &route_policy).await
            }
        }
    }

    fn address(&self, name: &Name, request: &mut Outbound) -> Result<Arc<Service>, Problem> {
        let unknown = || Code::BadRequest.because(format!("the config names no service {name}"));
        let service = self.service(name.as_str()).ok_or_else(unknown)?;
        service.address(request, &request.target.to_string()).map(|()| service)
    }

    pub async fn is_app_ready(&self, path: &PathAndQuery, time_limit: Duration) -> bool {
        let Some(app) = self.app() else { return false };
        let Ok(mut reply) = app.send(&Outbound::get(app.connector.host(), path.clone()), time_limit).await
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

/// A path, perhaps with a query, that a user gave as `field`.
pub fn parse_path(field: &str, text: &str) -> Result<PathAndQuery, Problem> {
    let is_plain =
        text.starts_with('/') && text.is_ascii() && !text.contains('#') && text.len() <= MAX_PATH_SIZE;
    text.parse().ok().filter(|_| is_plain).ok_or_else(|| {
        Code::BadRequest.because(format!(
            "`{field}` must start with `/`, be percent-encoded, and have at most {MAX_PATH_SIZE} bytes"
        ))
    })
}

/// For the record of an attempt that failed.
pub fn describe_reply(status: StatusCode, body: &[u8]) -> String {
    let text = excerpt(&String::from_utf8_lossy(&body[..body.len().min(4096)]));
    format!("the answer was {}{}{text}", status.as_u16(), if text.is_empty() { "" } else { ": " })
}
