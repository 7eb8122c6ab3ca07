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
use crate::proxy::system_client_config;
use crate::queue::QueueStatus;
use crate::role::RoleStatus;
use crate::saga::{self, SagaStatus};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// The URL of any node's API. The token is read from RINGWAY_API_TOKEN or RINGWAY_API_TOKEN_FILE
    #[arg(
        long,
        global = true,
        env = "RINGWAY_API_URL",
        value_name = "URL",
        default_value = "http://127.0.0.1:8081"
    )]
    pub api: String,
    /// Print the result as JSON, for scripts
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
            .tls_backend_preconfigured(system_client_config(api.starts_with("https:"))?)
            .connect_timeout(TIMEOUT);
        let scheme = if api.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}", api.trim_end_matches('/'));
        Ok(Self { http: http.build()?, url, token: Secret::read_api_token()?, prints_json: false })
    }

    pub fn without_token(self) -> Self {
        Self { token: None, ..self }
    }

    /// Prints `value` as JSON if `--json` was given. Otherwise calls `describe` to print the value for people.
    pub fn show<T: Serialize>(&self, value: &T, describe: impl FnOnce(&T)) -> Result<()> {
        if self.prints_json {
            print(serde_json::to_string_pretty(value)?)
        } else {
            describe(value)
        }
        Ok(())
    }

    /// Makes a call that has no body, and parses the JSON reply. Fails if the node does not answer within
    /// [`TIMEOUT`].
    pub async fn call<T: DeserializeOwned>(&self, method: Method, target: &str) -> Result<T> {
        let reply = tokio::time::timeout(TIMEOUT, self.call_without_timeout(method, target, &())).await;
        reply.map_err(|_| Code::Unreachable.because(format!("{} did not answer", self.url)))?
    }

    /// Makes a call that may take a long time, and parses the JSON reply.
    pub async fn call_without_timeout<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.send(method, target, body).await?.json().await.ok().with_context(|| self.not_an_api())
    }

    /// Sends a request, and waits for the reply with no time limit. A reply that is not a success becomes an error.
    /// Pass `&()` to send no body.
    pub async fn send(
        &self,
        method: Method,
        target: &str,
        body: &impl Serialize,
    ) -> Result<reqwest::Response> {
        let url = &self.url;
        let body = serde_json::to_vec(body)?;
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
            "the reply from {} is not from Ringway's API; set --api to a node's --api-listen address",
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

    /// Reads pages until the list ends or `limit` items have been read. `target` must end in `?` or `&`. `split_page`
    /// returns a page's items and its `next` value.
    pub async fn list<P: DeserializeOwned, T>(
        &self,
        target: &str,
        limit: usize,
        split_page: fn(P) -> (Vec<T>, Option<String>),
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let mut after = None;
        loop {
            let page =
                format!("{target}{}limit={}", parameter("after", after), (limit - all.len()).clamp(1, 1000));
            let (items, next) = split_page(self.call(Method::GET, &page).await?);
            all.extend(items);
            if next.is_none() || all.len() >= limit {
                return Ok(all);
            }
            after = next;
        }
    }
}

/// Percent-encodes `text` for use in a path or a query.
pub fn percent_encoded(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), NON_ALPHANUMERIC).to_string()
}

/// Formats a query parameter as `name=value&`. Returns an empty string if there is no value.
pub fn parameter(name: &str, value: Option<impl ToString>) -> String {
    value.map(|value| format!("{name}={}&", percent_encoded(value.to_string()))).unwrap_or_default()
}
