//! The fuzz target for route matching. A panic here means a bug.

use std::path::Path;
use std::sync::LazyLock;

use http::{HeaderMap, HeaderValue, Uri, header};

use super::{Routes, path};
use crate::config::Config;
use crate::dispatch::holder::forwarding::ForwardedTurn;

const CONFIG: &str = "
routes.carts = { path = '/c/{id}', key = 'path:id', mode = 'actor' }
routes.search = { path = '/s', key = 'query:k' }
routes.account = { path = '/a', key = 'cookie:k' }
routes.hidden = { path = '/{tenant}/h', internal = true }";

static ROUTES: LazyLock<Routes> = LazyLock::new(|| {
    Routes::new(&Config::parse(CONFIG, Path::new("")).expect("it is valid"), &Default::default())
});

pub fn route(bytes: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(bytes) else { return };
    let _ = ForwardedTurn::read(&value);
    let headers = HeaderMap::from_iter([(header::COOKIE, value)]);
    let _ = ROUTES.resolve(&http::Method::GET, &Uri::from_static("/a"), &headers);
    let Ok(target) = Uri::try_from([b"/", bytes].concat()) else { return };
    let _ = ROUTES.resolve_own(&target, Some(bytes));
    let Ok(routing) = ROUTES.resolve(&http::Method::GET, &target, &headers) else { return };
    let segments = path::segments(target.path());
    let is_at =
        |index: usize, name: &[u8]| segments.get(index).is_some_and(|found| found.eq_ignore_ascii_case(name));
    assert!(!is_at(0, b"internal") && !is_at(1, b"h"), "{target} is internal");
    assert_eq!(
        routing.actor.as_ref().map(|actor| &*actor.key),
        segments.get(1).filter(|_| is_at(0, b"c")).map(|key| &**key)
    );
}
