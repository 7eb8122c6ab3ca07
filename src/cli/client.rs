//! Calls a node's API.

use std::time::Duration;

use anyhow::{Context, Result};
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{BreakerPage, MemberPage, QueuePage, RolePage, SagaPage};
use crate::config::Secret;
use crate::dispatch::{BreakerStatus, MemberStatus};
use crate::problem::{Code, Problem};
use crate::process::print;
use crate::proxy::trusting_the_system;
use crate::queue::QueueStatus;
use crate::role::RoleStatus;
use crate::saga;
use crate::saga::SagaStatus;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// Any node's API. A token comes from RINGWAY_API_TOKEN or RINGWAY_API_TOKEN_FILE
    #[arg(
        long,
        global = true,
        env = "RINGWAY_API_URL",
        value_name = "URL",
        default_value = "http://127.0.0.1:8081"
    )]
    pub api: String,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
}

pub struct Client {
    http: reqwest::Client,
    url: String,
    token: Option<Secret>,
    prints_json: bool,
}

impl Options {
    pub fn connect(&self) -> Result<Client> {
        Ok(Client { prints_json: self.json, ..Client::new(&self.api)? })
    }
}

impl Client {
    pub fn new(api: &str) -> Result<Self> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_backend_preconfigured(trusting_the_system(api.starts_with("https:"))?)
            .connect_timeout(TIMEOUT);
        let scheme = if api.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}", api.trim_end_matches('/'));
        Ok(Self { http: http.build()?, url, token: Secret::of_api()?, prints_json: false })
    }

    pub fn without_token(self) -> Self {
        Self { token: None, ..self }
    }

    /// Prints `value` as JSON, or has `describe` print it for people.
    pub fn show<T: Serialize>(&self, value: &T, describe: impl FnOnce(&T)) -> Result<()> {
        if self.prints_json {
            print(serde_json::to_string_pretty(value)?)
        } else {
            describe(value)
        }
        Ok(())
    }

    /// For a call that is answered at once.
    pub async fn call<T: DeserializeOwned>(&self, method: Method, target: &str) -> Result<T> {
        let reply = tokio::time::timeout(TIMEOUT, self.order(method, target, &())).await;
        reply.map_err(|_| Code::Unreachable.because(format!("{} did not answer", self.url)))?
    }

    /// For a call that may wait.
    pub async fn order<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.send(method, target, body).await?.json().await.ok().with_context(|| self.not_an_api())
    }

    /// A reply of success, however long it takes. A `body` of `()` is none.
    pub async fn send(
        &self,
        method: Method,
        target: &str,
        body: &impl Serialize,
    ) -> Result<reqwest::Response> {
        let (url, body) = (&self.url, serde_json::to_vec(body)?);
        let mut request = self.http.request(method, format!("{url}{target}"));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose());
        }
        if body != b"null" {
            request = request.body(body);
        }
        let reply = request.send().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            Code::Unreachable
                .because(format!("cannot reach {url} ({cause}); start a node, or name one with --api"))
        })?;
        if !reply.status().is_success() {
            return Err(reply.json::<Problem>().await.ok().with_context(|| self.not_an_api())?.into());
        }
        Ok(reply)
    }

    fn not_an_api(&self) -> String {
        format!(
            "{} answered, but not as Ringway's API does; give --api a node's --api-listen address",
            self.url
        )
    }

    pub async fn roles(&self) -> Result<Vec<RoleStatus>> {
        self.list("/v1/roles?", usize::MAX, |page: RolePage| (page.roles, page.next)).await
    }

    pub async fn members(&self) -> Result<Vec<MemberStatus>> {
        self.list("/v1/members?", usize::MAX, |page: MemberPage| (page.members, page.next)).await
    }

    pub async fn breakers(&self) -> Result<Vec<BreakerStatus>> {
        self.list("/v1/breakers?", usize::MAX, |page: BreakerPage| (page.breakers, page.next)).await
    }

    pub async fn queues(&self) -> Result<Vec<QueueStatus>> {
        self.list("/v1/queues?", usize::MAX, |page: QueuePage| (page.queues, page.next)).await
    }

    pub async fn sagas(&self, state: Option<saga::SagaState>, limit: usize) -> Result<Vec<SagaStatus>> {
        let target = format!("/v1/sagas?{}", parameter("state", state));
        self.list(&target, limit, |page: SagaPage| (page.sagas, page.next)).await
    }

    /// Reads page after page. `target` ends in `?` or `&`.
    pub async fn list<P: DeserializeOwned, T>(
        &self,
        target: &str,
        limit: usize,
        open: fn(P) -> (Vec<T>, Option<String>),
    ) -> Result<Vec<T>> {
        let (mut all, mut after) = (Vec::new(), None);
        loop {
            let page =
                format!("{target}{}limit={}", parameter("after", after), (limit - all.len()).clamp(1, 1000));
            let (items, next) = open(self.call(Method::GET, &page).await?);
            all.extend(items);
            if next.is_none() || all.len() >= limit {
                return Ok(all);
            }
            after = next;
        }
    }
}

/// For a path or a query.
pub fn escaped(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), NON_ALPHANUMERIC).to_string()
}

/// `name=value&`, or nothing.
pub fn parameter(name: &str, value: Option<impl ToString>) -> String {
    value.map(|value| format!("{name}={}&", escaped(value.to_string()))).unwrap_or_default()
}
