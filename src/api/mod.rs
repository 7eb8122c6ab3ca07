//! The REST API. Handlers translate between HTTP and the other modules, and the OpenAPI document is
//! derived from them.

mod actors;
mod cluster;
mod events;
mod extract;
mod gate;
mod guard;
mod keys;
mod members;
mod observe;
mod openapi;
mod queues;
mod roles;
mod sagas;
mod services;

use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::response::Redirect;
use axum::routing::{any, get};
pub use cluster::{Cluster, Owners};
pub use events::EventPage;
use futures_util::FutureExt;
use http::HeaderValue;
use http::header::X_CONTENT_TYPE_OPTIONS;
pub use members::MemberPage;
pub use observe::BreakerPage;
pub use queues::{HoldChanged, QueuePage, ReplayRequest};
pub use roles::RolePage;
use tokio::net::TcpStream;
use tower::ServiceExt;
use tower_http::set_header::SetResponseHeaderLayer;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use utoipa_swagger_ui::SwaggerUi;

use crate::config::{Name, Secret};
use crate::dispatch::Dispatcher;
use crate::events::Events;
use crate::problem::Code;
use crate::proxy::{Server, Slot};
use crate::telemetry::Metrics;

pub struct Api {
    pub server: Server,
    pub cluster: Name,
    pub token: Option<Secret>,
    pub dispatcher: Arc<Dispatcher>,
    pub sagas: Arc<crate::saga::Runner>,
    pub events: Events,
    pub metrics: Metrics,
    pub dropped_calls: prometheus_client::metrics::counter::Counter,
}

impl Api {
    pub fn router(self: &Arc<Self>) -> Router {
        let (calls, document) = OpenApiRouter::with_openapi(openapi::Outline::openapi())
            .routes(routes!(cluster::get_cluster))
            .routes(routes!(cluster::get_owners))
            .routes(routes!(members::list_members))
            .routes(routes!(members::get_member, members::retire_member))
            .routes(routes!(members::drain_member))
            .routes(routes!(members::undrain_member))
            .routes(routes!(members::undamp_member))
            .routes(routes!(roles::list_roles))
            .routes(routes!(roles::get_role, roles::put_role, roles::delete_role))
            .routes(routes!(roles::transfer_role))
            .routes(routes!(roles::resign_role))
            .routes(routes!(roles::get_gates, roles::put_gates, roles::reset_gates))
            .routes(routes!(queues::list_queues))
            .routes(routes!(queues::get_queue, queues::put_queue, queues::delete_queue))
            .routes(routes!(queues::pause_queue))
            .routes(routes!(queues::resume_queue))
            .routes(routes!(queues::purge_queue))
            .routes(routes!(queues::replay_queue))
            .routes(routes!(events::publish_event, events::peek_events))
            .routes(routes!(events::publish_batch))
            .routes(routes!(events::list_dead_letters, events::bury_event))
            .routes(routes!(events::retry_dead_letters))
            .routes(routes!(events::discard_dead_letters))
            .routes(routes!(actors::list_actors))
            .routes(routes!(actors::get_actor, actors::save_actor, actors::delete_actor))
            .routes(routes!(keys::get_idempotency_key, keys::clear_idempotency_key))
            .routes(routes!(sagas::list_sagas))
            .routes(routes!(sagas::get_saga, sagas::start_saga))
            .routes(routes!(sagas::cancel_saga))
            .routes(routes!(sagas::resume_saga))
            .routes(routes!(observe::list_breakers))
            .routes(routes!(observe::follow_events))
            .routes(routes!(observe::get_metrics))
            .split_for_parts();
        let docs = SwaggerUi::new("/docs")
            .url("/openapi.json", openapi::complete(document))
            .config(utoipa_swagger_ui::Config::default().validator_url("none"));
        calls
            .route(&format!("{}{{*rest}}", services::PREFIX), any(services::call_service))
            .route_layer(from_fn_with_state(self.clone(), guard::require_token))
            // The docs say nothing of this cluster, and a browser must load them to be given the token.
            .merge(docs)
            .route("/", get(Redirect::temporary("/docs/")))
            .fallback(async || Code::NotFound.because("there is no such call; `/docs` lists them all"))
            .method_not_allowed_fallback(async || Code::MethodNotAllowed.because("see the `Allow` header"))
            .layer(from_fn_with_state(self.clone(), guard::refuse_other_sites))
            .layer(SetResponseHeaderLayer::if_not_present(
                X_CONTENT_TYPE_OPTIONS,
                HeaderValue::from_static("nosniff"),
            ))
            .with_state(self.clone())
    }

    pub async fn serve(self: Arc<Self>, router: Router, socket: TcpStream, slot: Slot) {
        let handle = |request| router.clone().oneshot(request).map(|Ok(reply)| reply);
        self.server.serve(Box::new(socket), slot, handle).await;
    }
}
