use std::path::Path;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::Routes;
use crate::config::Config;
use crate::problem::Code;
use crate::ring::Position;

const ROUTES: &str = r#"
[routes]
carts = { path = "/carts/{id}", key = "path:id" }
items = { path = "/carts/{id}/items/{item}", key = "path:item" }
shared = { path = "/carts/shared", key = "header:X-Team" }
tenant = { path = "/{tenant}/reports", key = "path:tenant" }
search = { path = "/search", key = "query:user" }
account = { path = "/account", key = "cookie:session" }
menu = { path = "/Café/{table}", key = "path:table" }
admin = { path = "/{tenant}/admin", internal = true }
hooks = { path = "/internal/hooks/{source}", key = "path:source" }
"#;

fn resolve_in(
    config: &str,
    target: &str,
    headers: &[(&'static str, &[u8])],
) -> Result<Option<Position>, Code> {
    let routes = Routes::new(&Config::parse(config, Path::new("test.toml")).unwrap(), &Default::default());
    let header = |(name, value): &(&'static str, &[u8])| {
        (HeaderName::from_static(name), HeaderValue::from_bytes(value).unwrap())
    };
    let headers: HeaderMap = headers.iter().map(header).collect();
    routes
        .resolve(&http::Method::GET, &target.parse().unwrap(), &headers)
        .map(|routing| routing.position)
        .map_err(|problem| problem.code)
}

fn resolve(target: &str, headers: &[(&'static str, &[u8])]) -> Result<Option<Position>, Code> {
    resolve_in(ROUTES, target, headers)
}

fn key(key: impl AsRef<[u8]>) -> Result<Option<Position>, Code> {
    Ok(Some(Position::of(key.as_ref())))
}

#[test]
fn a_key_is_the_same_bytes_wherever_it_travels() {
    let bytes = b"Jos\xc3\xa9 \xff+/";
    let encoded = "Jos%C3%A9%20%FF%2B%2F";
    assert_eq!(resolve("/", &[("ringway-key", bytes)]), key(bytes));
    assert_eq!(resolve("/carts/shared", &[("x-team", bytes)]), key(bytes));
    assert_eq!(resolve(&format!("/carts/{encoded}"), &[]), key(bytes));
    assert_eq!(resolve(&format!("/search?q=1&us%65r={encoded}"), &[]), key(bytes));
    assert_eq!(
        resolve("/account", &[("cookie", format!("sessions=1; session=\"{encoded}\"").as_bytes())]),
        key(bytes)
    );
}

#[test]
fn a_plus_is_a_space_only_in_a_query() {
    assert_eq!(resolve("/search?user=a+b", &[]), key("a b"));
    assert_eq!(resolve("/carts/a+b", &[]), key("a+b"));
    assert_eq!(resolve("/account", &[("cookie", b"session=a+b")]), key("a+b"));
}

#[test]
fn every_spelling_of_a_path_gives_one_key() {
    for path in [
        "/carts/7/",
        "/CARTS/7",
        "//carts//7",
        "/c%61rts/%37",
        "/carts;v=1/7;jsessionid=x",
        "/x/../carts/./7",
        "/carts/8/%2e%2E/7",
        "/../carts/7/below",
    ] {
        assert_eq!(resolve(path, &[]), key("7"), "{path}");
    }
    assert_eq!(resolve("/CAF%C3%89/7", &[]), key("7"));
    assert_eq!(resolve("/carts/%2537", &[]), key("%37"), "decoded only once");
}

#[test]
fn a_literal_beats_a_parameter_and_then_the_longer_route_wins() {
    assert_eq!(resolve("/carts/7/items/9", &[]), key("9"));
    assert_eq!(resolve("/carts/7/items", &[]), key("7"));
    assert_eq!(resolve("/carts/shared/items/9", &[("x-team", b"red")]), key("red"));
    assert_eq!(resolve("/carts/reports", &[]), key("reports"));
    assert_eq!(resolve("/acme/reports", &[]), key("acme"));
}

#[test]
fn without_a_route_the_key_is_optional() {
    assert_eq!(resolve("/carts", &[]), Ok(None));
    assert_eq!(resolve("*", &[]), Ok(None));
    assert_eq!(resolve("/carts/7", &[("ringway-key", b"ignored")]), key("7"));
}

#[test]
fn a_key_that_is_missing_empty_repeated_or_long_is_refused() {
    for target in ["/search", "/search?user", "/search?user=", "/search?user=a&user=b", "/carts/shared"] {
        assert_eq!(resolve(target, &[]), Err(Code::BadKey), "{target}");
    }
    assert_eq!(resolve("/account", &[("cookie", b"session=a"), ("cookie", b"session=b")]), Err(Code::BadKey));
    assert_eq!(resolve("/", &[("ringway-key", b"a"), ("ringway-key", b"b")]), Err(Code::BadKey));
    assert_eq!(resolve("/", &[("ringway-key", b"")]), Err(Code::BadKey));
    assert_eq!(resolve("/", &[("ringway-key", &[b'k'; 1025])]), Err(Code::BadKey));
    assert_eq!(resolve("/", &[("ringway-key", &[b'k'; 1024])]), key([b'k'; 1024]));
}

#[test]
fn an_encoded_slash_that_would_change_the_route_is_refused() {
    for path in ["/carts%2F7", "/carts/7%2fitems%2F9", "/internal%2Frefund", "/carts/..%2Finternal"] {
        assert_eq!(resolve(path, &[]), Err(Code::AmbiguousPath), "{path}");
    }
}

#[test]
fn an_internal_route_is_refused_however_it_is_spelled() {
    for path in [
        "/internal",
        "/INTERNAL/refund",
        "//internal",
        "/%69nternal",
        "/internal;x/refund",
        "/x/../internal",
        "/x/%2e%2e/internal",
        "/x/..;/internal",
        "/internal/../x",
        "/internal\\refund",
        "/x/..%5Cinternal",
        "/internal%3Bx",
        "//host/internal",
        "/\\host/internal",
        "/%C4%B1nternal",
        "/acme//../admin",
        "/internal/hooks/../refund",
        "/internal/refund/../hooks/github",
    ] {
        assert_eq!(resolve(path, &[]), Err(Code::InternalRoute), "{path}");
    }
    assert_eq!(resolve("/internals", &[]), Ok(None));
    assert_eq!(resolve("/x/internal", &[]), Ok(None));
}

#[test]
fn an_internal_route_beats_all_but_those_written_below_it() {
    assert_eq!(resolve("/carts/admin", &[]), Err(Code::InternalRoute));
    assert_eq!(resolve("/internal/reports", &[]), Err(Code::InternalRoute));
    assert_eq!(resolve("/internal/hooks/github", &[]), key("github"));
}

#[test]
fn only_an_explicit_setting_opens_the_default_internal_route() {
    assert_eq!(resolve_in("routes.x = { path = '/internal' }", "/internal/a", &[]), Err(Code::InternalRoute));
    assert_eq!(
        resolve_in("routes.x = { path = '/internal', internal = false }", "/internal/a", &[]),
        Ok(None)
    );
}

#[test]
fn the_checksum_follows_what_routes_do_and_not_their_names() {
    let checksum =
        |config| Routes::new(&Config::parse(config, Path::new("")).unwrap(), &Default::default()).checksum();
    let carts = checksum("routes.a = { path = '/carts/{id}', key = 'path:id' }");
    assert_eq!(carts, checksum("routes.b = { path = '/Carts/{cart}/', key = 'path:cart' }"));
    assert_ne!(carts, checksum("routes.a = { path = '/carts/{id}', key = 'query:id' }"));
    assert_ne!(carts, checksum("routes.a = { path = '/carts/{id}', key = 'path:id', dedupes = true }"));
}
