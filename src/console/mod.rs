//! The console, which is one web page that is built into the binary. The page learns about the cluster only through
//! the API.

use axum::Router;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};

/// The content security policy. It forbids resources from other origins, inline scripts and styles, and turning
/// strings into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, content type and text of each file.
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/console/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/console/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/console/main.js", SCRIPT, include_str!("main.js")),
    ("/console/api.js", SCRIPT, include_str!("api.js")),
    ("/console/dom.js", SCRIPT, include_str!("dom.js")),
    ("/console/ring.js", SCRIPT, include_str!("ring.js")),
    ("/console/cluster.js", SCRIPT, include_str!("cluster.js")),
    ("/console/queues.js", SCRIPT, include_str!("queues.js")),
    ("/console/sagas.js", SCRIPT, include_str!("sagas.js")),
];

pub fn pages() -> Router {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (CACHE_CONTROL, "no-cache"),
            (REFERRER_POLICY, "no-referrer"),
        ];
        router.route(path, get((headers, text)))
    })
}
