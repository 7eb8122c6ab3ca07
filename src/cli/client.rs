//! Calls a node's API.

use std::time::Duration;

use anyhow::{Context, Result};
use http::Method;
use serde::de::DeserializeOwned;

use crate::api::{BreakerPage, MemberPage, RolePage};
use crate::config::Secret;
use crate::dispatch::{BreakerStatus, MemberStatus};
use crate::problem::Problem;
use crate::role::RoleStatus;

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
}

impl Client {
    pub fn new(api: &str) -> Result<Self> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(TIMEOUT);
        let scheme = if api.contains("://") { "" } else { "http://" };
        Ok(Self {
            http: http.build()?,
            url: format!("{scheme}{}", api.trim_end_matches('/')),
            token: Secret::of_api()?,
        })
    }

    pub async fn call<T: DeserializeOwned>(&self, method: Method, target: &str) -> Result<T> {
        let reply = tokio::time::timeout(TIMEOUT, self.send(method, target, None)).await;
        let reply = reply.with_context(|| format!("{} did not answer", self.url))??;
        reply.json().await.ok().with_context(|| self.not_an_api())
    }

    /// A reply of success, however long it takes.
    pub async fn send(
        &self,
        method: Method,
        target: &str,
        body: Option<serde_json::Value>,
    ) -> Result<reqwest::Response> {
        let url = &self.url;
        let mut request = self.http.request(method, format!("{url}{target}"));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose());
        }
        if let Some(body) = &body {
            request = request.json(body);
        }
        let reply = request.send().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow::anyhow!("cannot reach {url} ({cause}); start a node, or name one with --api")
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
        self.list("/v1/roles", |page: RolePage| (page.roles, page.next)).await
    }

    pub async fn members(&self) -> Result<Vec<MemberStatus>> {
        self.list("/v1/members", |page: MemberPage| (page.members, page.next)).await
    }

    pub async fn breakers(&self) -> Result<Vec<BreakerStatus>> {
        self.list("/v1/breakers", |page: BreakerPage| (page.breakers, page.next)).await
    }

    async fn list<P: DeserializeOwned, T>(
        &self,
        path: &str,
        open: fn(P) -> (Vec<T>, Option<String>),
    ) -> Result<Vec<T>> {
        let (mut all, mut after) = (Vec::new(), Some(String::new()));
        while let Some(last) = after {
            let (items, next) = open(self.call(Method::GET, &format!("{path}?after={last}")).await?);
            all.extend(items);
            after = next;
        }
        Ok(all)
    }
}
