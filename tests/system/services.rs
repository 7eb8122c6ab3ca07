//! Calls to outside services, by an app or by a route.

use crate::support::app::App;
use crate::support::http::get;
use crate::support::tls::Certificate;
use crate::support::{Cluster, Launch, Node};

async fn node_calling(url: &str, more: &str) -> Node {
    Launch::named("n1").config(&format!("[services.pay]\nurl = '{url}'\n{more}")).start().await
}

#[tokio::test]
async fn an_app_calls_a_service_below_its_url_and_the_token_stays_behind() {
    let service = App::start().await;
    let config = format!("services.pay.url = '{}/v2/'", service.url());
    let node = Launch::named("n1").config(&config).env("RINGWAY_API_TOKEN", "token").start().await;
    let call = |target| get(node.api, target).header("authorization", "Bearer token");

    assert_eq!(call("/v1/services/pay/a%2Fb/c?d=%20").method("POST").body("whole").await.text(), "whole");
    let seen = service.last_seen();
    assert_eq!((seen.uri.to_string(), seen.headers.get("authorization")), ("/v2/a%2Fb/c?d=%20".into(), None));
    assert_eq!(format!("http://{}", seen.headers["host"].to_str().unwrap()), service.url());

    call("/v1/services/pay").header("ringway-authorization", "Basic theirs").await.expect(200);
    let seen = service.last_seen();
    assert_eq!((seen.uri.path(), seen.headers["authorization"].as_bytes()), ("/v2", &b"Basic theirs"[..]));
    assert!(!seen.headers.contains_key("ringway-authorization"));

    call("/v1/services/pay").header("ringway-path", "/a/b%2Fc?d=e").await.expect(200);
    let seen = service.last_seen();
    assert_eq!((seen.uri.to_string(), seen.headers.get("ringway-path")), ("/v2/a/b%2Fc?d=e".into(), None));
    call("/v1/services/pay/a").header("ringway-path", "/b").await.problem(400, "bad_request");
    call("/v1/services/pay").header("ringway-path", "b").await.problem(400, "bad_request");
    call("/v1/services/pay").header("ringway-path", "/../b").await.problem(400, "ambiguous_path");

    get(node.api, "/v1/services/pay/a").await.problem(401, "unauthorized");
    call("/v1/services/other/a").await.problem(404, "not_found");
}

#[tokio::test]
async fn no_path_climbs_above_the_url_or_reaches_another_host() {
    let (service, other) = (App::start().await, App::start().await);
    let node = node_calling(&format!("{}/v2", service.url()), "").await;
    for path in ["..", "a/../../b", "%2e%2E/b", "..%2Fb", "..;x/b", "..%5cb", "%252e%252e/b"] {
        get(node.api, &format!("/v1/services/pay/{path}")).await.problem(400, "ambiguous_path");
    }
    let host = other.url().trim_start_matches("http://");
    get(node.api, &format!("/v1/services/pay@{host}/a")).await.problem(404, "not_found");
    for path in [format!("/{host}/a"), format!("@{host}"), other.url().into()] {
        get(node.api, &format!("/v1/services/pay/{path}")).await.expect(200);
        assert_eq!(service.last_seen().uri.to_string(), format!("/v2/{path}"));
    }
    assert_eq!((service.seen().len(), other.seen().len()), (3, 0));
}

#[tokio::test]
async fn a_redirect_is_not_followed_and_cannot_lead_the_app_into_the_api() {
    let ((service, mut requests), other) = (App::by_hand().await, App::start().await);
    let node = node_calling(&format!("{}/v2", service.url()), "").await;
    for (given, passed_on) in [
        (format!("{}/a", other.url()), format!("{}/a", other.url())),
        ("/v2/b?c".into(), "/v1/services/pay/b?c".into()),
        ("b".into(), "/v1/services/pay/b".into()),
        ("/v1/members/n1/drain".into(), format!("{}/v1/members/n1/drain", service.url())),
        ("../../members".into(), format!("{}/members", service.url())),
    ] {
        let redirect = format!(
            "HTTP/1.1 307 Elsewhere\r\nLocation: {given}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        );
        let (answer, _) =
            tokio::join!(get(node.api, "/v1/services/pay/a").into_future(), requests.answer(redirect));
        assert_eq!(answer.expect(307).header("location"), passed_on);
    }
    assert!(other.seen().is_empty());
}

#[tokio::test]
async fn a_service_has_its_own_policy_and_breaker() {
    let service = App::start().await;
    let settings = "policy = 'twice'\ndedupes = true\nbreaker = { failures = 4, open_for = '1h' }\n[policies.twice]\nmax_attempts = 2";
    let node = node_calling(service.url(), settings).await;
    service.set_status(503);
    let call = || get(node.api, "/v1/services/pay/charges").method("POST");
    for attempts in [2, 4] {
        assert_eq!((call().await.status, service.seen().len()), (503, attempts));
    }
    call().await.problem(503, "breaker_open");
    assert_eq!(node.ask("/v1/breakers").await["breakers"][0]["id"], "service/pay");
}

#[tokio::test]
async fn one_cluster_forwards_to_another_over_tls_and_attempts_do_not_multiply() {
    let certificate = Certificate::new();
    let far = Cluster::configured(2, &certificate.config()).await;
    let (url, key) =
        (format!("https://localhost:{}", far.nodes[0].gateway.port()), far.key_of(&["n2"]).await);
    let trusting = |authority: &Certificate, protocol| {
        format!(
            "ca_file = {:?}\nprotocol = '{protocol}'\n[routes.far]\npath = '/'\nservice = 'pay'",
            authority.path("cert")
        )
    };
    let near = node_calling(&url, &trusting(&certificate, "http1")).await;
    near.get("/_ringway/ready").await.expect(200);
    assert_eq!(near.get("/carts?a").key(&key).await.owner(), "n2");
    assert_eq!(far.apps[1].last_seen().uri, "/carts?a");
    near.get("/status/503").key(&key).await.expect(503);
    assert_eq!(far.apps[1].seen().len(), 1 + 3);

    assert_eq!(
        node_calling(&url, &trusting(&certificate, "http2")).await.get("/").key(&key).await.owner(),
        "n2"
    );
    node_calling(&url, &trusting(&Certificate::new(), "http1"))
        .await
        .get("/")
        .await
        .problem(503, "unreachable");
}

#[tokio::test]
async fn clusters_that_forward_to_each_other_do_not_do_so_for_ever() {
    let node = Launch::named("n1").start().await;
    node.reload(&format!(
        "services.me.url = 'http://{}'\nroutes.all = {{ path = '/', service = 'me' }}",
        node.gateway
    ))
    .await;
    node.get("/").await.problem(508, "loop");
}
