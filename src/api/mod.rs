//! The REST API. Handlers translate between HTTP and the other modules. The OpenAPI document is derived from the
//! handlers, so their doc comments are written for users.

mod actors;
mod broadcast;
mod cluster;
mod events;
mod extract;
mod gate;
mod guard;
mod input;
mod keys;
mod kind;
mod log;
mod members;
mod memory;
mod observe;
mod openapi;
mod queues;
mod roles;
mod sagas;
mod services;

use std::net::IpAddr;
use std::sync::Arc;

pub use actors::{ActorPage, ActorState};
use arc_swap::{ArcSwap, ArcSwapOption};
use axum::Router;
use axum::routing::{any, get};
pub use cluster::{Cluster, Owners};
pub use events::{DeadLetterCount, EventPage};
use futures_util::FutureExt;
use guard::{CallerAddress, guarded};
use http::header::X_CONTENT_TYPE_OPTIONS;
use http::{HeaderValue, Request};
pub use keys::{ClearedKeys, IdempotencyRecords, IdempotencyUsagePage};
use kind::{DeclaredKinds, Kind};
pub use members::MemberPage;
pub use memory::ApiMemory;
pub use observe::BreakerPage;
use prometheus_client::metrics::counter::Counter;
pub use queues::{HoldChanged, Purged, QueuePage, ReplayRequest, Replayed};
pub use roles::RolePage;
use rustls::ServerConfig;
pub use sagas::SagaPage;
use tower::ServiceExt;
use tower_http::compression::CompressionLayer;
use tower_http::set_header::SetResponseHeader;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use utoipa_swagger_ui::SwaggerUi;

use crate::actor::States;
use crate::config::{Name, Tokens};
use crate::dispatch::{Breakers, CurrentPlan, Directory, Dispatcher, OwnCalls};
use crate::events::Events;
use crate::members::Members;
use crate::problem::Code;
use crate::proxy::{CallerBody, Server, Slot};
use crate::role::Roles;
use crate::runtime::net::TcpStream;
use crate::saga;
use crate::session::Lease;
use crate::store::Store;
use crate::telemetry::{Metrics, with_request_id};

/// The paths that report the node's health. They are served even when the API has reached its connection limit.
pub const HEALTH_PATHS: &[&str] = &["/metrics", "/v1/cluster"];

/// The state that all handlers share.
pub struct Api {
    pub server: Server,
    /// The cluster's name.
    pub cluster: Name,
    pub tokens: ArcSwap<Tokens>,
    /// The TLS configuration, or `None` if the API serves plain HTTP.
    pub certificate: ArcSwapOption<ServerConfig>,
    /// Whether the access log is on.
    pub logs_access: bool,
    pub store: Store,
    pub lease: Lease,
    pub members: Members,
    pub directory: Arc<Directory>,
    pub roles: Arc<Roles>,
    pub plan: Arc<CurrentPlan>,
    pub breakers: Breakers,
    pub dispatcher: Arc<Dispatcher>,
    pub own_calls: Arc<OwnCalls>,
    pub states: States,
    pub sagas: Arc<saga::Runner>,
    pub events: Events,
    pub metrics: Metrics,
    /// The number of calls that an output gate has dropped.
    pub dropped_calls: Counter,
    pub memory: ApiMemory,
}

impl Api {
    /// Builds the API's router. The router also serves `pages`, such as the console, which need no token.
    pub fn router(self: &Arc<Self>, pages: Router) -> Router {
        let (calls, document) = OpenApiRouter::with_openapi(openapi::BaseDocument::openapi())
            .routes(routes!(cluster::get_cluster))
            .routes(routes!(cluster::get_owners))
            .routes(routes!(cluster::get_ring))
            .routes(routes!(cluster::get_backup))
            .routes(routes!(members::list_members))
            .routes(routes!(members::get_member, members::retire_member))
            .routes(routes!(members::drain_member))
            .routes(routes!(members::undrain_member))
            .routes(routes!(members::undamp_member))
            .routes(routes!(broadcast::broadcast))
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
            .routes(routes!(keys::list_idempotency_usage))
            .routes(routes!(keys::get_idempotency_usage, keys::clear_idempotency_route))
            .routes(routes!(keys::get_idempotency_key, keys::clear_idempotency_key))
            .routes(routes!(sagas::list_sagas))
            .routes(routes!(sagas::get_saga, sagas::start_saga))
            .routes(routes!(sagas::cancel_saga))
            .routes(routes!(sagas::resume_saga))
            .routes(routes!(observe::list_breakers))
            .routes(routes!(observe::follow_events))
            .routes(routes!(observe::get_metrics))
            .split_for_parts();
        let document = openapi::complete(document);
        let document_3_0 = openapi::as_3_0(&document);
        let kinds = Arc::new(DeclaredKinds::in_document(&document));
        let wrong_method = async || {
            Code::MethodNotAllowed.because("this path does not support the method; see the `Allow` header")
        };

        let docs = SwaggerUi::new("/docs")
            .external_url_unchecked("/openapi.json", document)
            .config(utoipa_swagger_ui::Config::default().validator_url("none"));
        let pages = pages
            .merge(docs)
            .route("/openapi-3.0.json", get(axum::Json(document_3_0)))
            .method_not_allowed_fallback(wrong_method)
            .layer(CompressionLayer::new());
        let services = Router::new()
            .route(&format!("{}{{*rest}}", services::PREFIX), any(services::call_service))
            .with_state(self.clone());
        let calls = calls
            .with_state(self.clone())
            .fallback(async || Code::NotFound.because("there is no such call; `/docs` lists them all"))
            .method_not_allowed_fallback(wrong_method);

        guarded(calls, self, move |request| kinds.kind_of(request))
            .merge(guarded(services, self, |_| Kind::Service))
            .merge(guarded(
                pages,
                self,
                |request| if request.method().is_safe() { Kind::Page } else { Kind::Admin },
            ))
    }

    /// Serves the requests of one connection, until the connection closes.
    pub async fn serve(self: Arc<Self>, router: Router, socket: TcpStream, from: IpAddr, slot: Slot) {
        let Some(stream) = self.server.secure(socket, self.certificate.load_full()).await else { return };
        let no_sniffing = HeaderValue::from_static("nosniff");
        let service =
            with_request_id(SetResponseHeader::if_not_present(router, X_CONTENT_TYPE_OPTIONS, no_sniffing));
        let handle = |mut request: Request<CallerBody>| {
            request.extensions_mut().insert(CallerAddress(from));
            service.clone().oneshot(request).map(|Ok(reply)| reply)
        };
        self.server.serve(stream, slot, handle).await;
    }
}
