//! Posts one message to every healthy app, once.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::StatusCode;
use http::uri::PathAndQuery;

use super::OwnCalls;
use super::destination::{Admission, Destination, subject};
use crate::config::Name;
use crate::gossip::AppHealth;
use crate::problem::{Code, Problem};
use crate::proxy::{Failure, SendOptions};

/// How long each app may take to begin its reply.
const TIME_LIMIT: Duration = Duration::from_secs(10);

impl OwnCalls {
    /// Returns the result of each live member that has an app, in order of name. A member whose app is not healthy is
    /// listed with a failure.
    pub async fn broadcast(
        &self,
        path: PathAndQuery,
        json: Bytes,
    ) -> Result<Vec<(Name, Result<StatusCode, Failure>)>, Problem> {
        self.plan.get().routes.check_internal("path", &path.clone().into())?;
        let post = async |(destination, is_healthy): (Arc<Destination>, bool)| {
            let result = if is_healthy {
                self.post_once(&destination, path.clone(), json.clone()).await
            } else {
                Err(Failure::not_sent(
                    Code::NotReady,
                    format!("the app on {} is not healthy", destination.name),
                ))
            };
            (destination.name.clone(), result)
        };
        let apps = {
            let topology = self.directory.topology();
            Vec::from_iter(topology.members.iter().filter_map(|member| {
                Some((
                    topology.destination(member.name.as_str())?.clone(),
                    member.profile.app == AppHealth::Healthy,
                ))
            }))
        };
        Ok(join_all(apps.into_iter().map(post)).await)
    }

    async fn post_once(
        &self,
        to: &Destination,
        path: PathAndQuery,
        json: Bytes,
    ) -> Result<StatusCode, Failure> {
        let request = self.post(path, "broadcast", json);
        let options = SendOptions::within(TIME_LIMIT);
        let mut reply =
            to.send(&request, Admission::Delivery, || subject::of(&request, None), &options).await?;
        // Reading a short reply lets its connection be used again.
        reply.body_mut().read_opening().await;
        Ok(reply.status())
    }
}
