use std::path::Path;

use super::*;

fn parse(text: &str) -> anyhow::Result<Config> {
    Config::parse(text, Path::new("etc/ringway.toml"))
}

#[test]
fn a_mistake_gives_file_line_and_remedy() {
    for (text, line, remedy) in [
        ("\n\nlisen = 1", 3, "expected one of `name`, `cluster`, `listen`"),
        ("[app]\nhealth = '/'", 2, "`health_path`"),
        ("app = 'http://127.0.0.1:3000'", 1, "write `[app]`"),
        ("[app]\nurl = 'https://app'", 2, "http://127.0.0.1:3000"),
        ("[app]\nidle_timeout = 5", 2, "with a unit"),
        ("[app]\nidle_timeout = '0s'", 2, "from 1ms"),
        ("[app]\nhealth_path = 'healthz'", 2, "\"/healthz\""),
        ("listen = 'localhost'", 1, "127.0.0.1:8080"),
        ("listen = ':80'", 1, "0.0.0.0:80"),
        ("[app]\nidle_timeout = '10M'", 2, "\"10m\" or \"10months\""),
        ("[app]\nhost = 'https://shop.example'", 2, "is not a host"),
        ("[routes.a]\npath = '/odata/$metadata'", 2, "`%24metadata`"),
        ("[routes.a]\npath = '/a'\nmode = 'actor'\nkey = 'affinity'", 4, "only a sticky route"),
        ("join = 'host'", 1, "square brackets"),
        ("[tls]\ncert = 'cert.pem'\nkey = 'key.pem'", 2, "no file etc/cert.pem"),
        ("[store]\nvoters = 4", 2, "3 or 5"),
        ("[roles.r]\ngates = { input = 'enabled' }", 2, "set `output`"),
        ("[roles.r]\nrun = './writer'", 2, "square brackets"),
        ("[routes.a]\npath = '/a'\nrole = 'r'", 3, "mode = "),
        ("weight = 0", 1, "use 1 to 100"),
        ("name = 'a b'", 1, "ASCII letters"),
        ("join = ['host:http']", 1, "host:7946"),
        ("trusted_proxies = ['lb']", 1, "10.0.0.0/8"),
        ("[limits]\nheader_size = '1GiB'", 2, "out of range"),
        ("[policies.p]\nmultiplier = 0.5", 2, "use 1 to 100"),
        ("[policies.p]\nretry_statuses = [200]", 2, "400 to 599"),
        ("[policies.p]\nretry_on = ['always']", 2, "`not_sent`"),
        ("[damping]\nmax_share = nan", 2, "use 0 to 1"),
        ("[services.s]\nurl = 'https://me:pw@host'", 2, "no password"),
        ("[services.s]\nurl = 'http://host'\npolicy = 'p'", 3, "no `[policies.p]`"),
        ("[routes.a]\npath = '/a'\nservice = 's'", 3, "no `[services.s]`"),
        ("[routes.a]\npath = 'carts'", 2, "must start with `/`"),
        ("[routes.a]\npath = '/carts/*'", 2, "remove the `*`"),
        ("[routes.a]\npath = '/carts/:id'", 2, "`{id}`"),
        ("[routes.a]\npath = '/{a}/{a}'", 2, "rename one"),
        ("[routes.a]\npath = '/_Ringway/x'", 2, "reserved"),
        ("[routes.a]\npath = '/a'\nkey = 'body:id'", 3, "`header:NAME`"),
        ("[routes.a]\npath = '/a'\nkey = 'path:id'", 3, "has no `{id}`"),
        ("[routes.a]\npath = '/a'\nmode = 'random'", 3, "use \"sticky\""),
        ("[routes.a]\npath = '/a/{x}'\n[routes.b]\npath = '/A/{y}/'", 4, "match the same paths"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.starts_with(&format!("etc/ringway.toml:{line}:")), "{text:?} gave {error}");
        assert!(error.contains(remedy), "{text:?} gave {error}");
    }
}

#[test]
fn other_frameworks_ways_of_writing_a_parameter_are_refused() {
    let route = |segment: &str| parse(&format!("routes.a.path = '/a/{segment}/b'"));
    let foreign = r"<id> <int:id> [team] [[...slug]] $id ${id} :id {id:int} {{id}} (\d+) (?P<id>.+) \d+ ^a a$ a|b .+ %s %d file.:ext a(.:format) (group) a(";
    for segment in foreign.split(' ') {
        let error = route(segment).unwrap_err().to_string();
        assert!(error.contains("`{id}`"), "{segment} gave {error}");
        let literal = error.rsplit('`').nth(1).unwrap();
        let path = route(literal).unwrap().routes["a"].path.get_ref().clone();
        assert_eq!(path.0[1], Segment::Literal(fold_case(segment)));
    }
    for segment in ["@me", "jobs:cancel", "Products(1)", "v1.2", "~user", "a+b", "caf%C3%A9", "café"] {
        assert!(route(segment).is_ok(), "{segment}");
    }
}

#[test]
fn a_host_name_or_a_bare_ipv6_address_will_do() {
    let config = parse("listen = 'localhost:80'\nadvertise = 'fd00::7'").unwrap();
    assert_eq!(config.listen, ([127, 0, 0, 1], 80).into());
    assert_eq!(config.advertise, Some(HostPort { host: "fd00::7".into(), port: None }));
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let clean = "name = 'n1'\n[routes.carts]\npath = '/carts/{id}'\nkey = 'path:id'\n";
    assert_eq!(parse(&format!("\u{feff}{}", clean.replace('\n', "\r\n"))).unwrap(), parse(clean).unwrap());
}

#[test]
fn a_secret_is_the_same_however_it_was_saved() {
    assert_eq!(Secret::from("\u{feff}open sesame\r\n").expose(), "open sesame");
}

#[test]
fn an_error_does_not_repeat_a_misplaced_secret() {
    assert!(!parse("secret = 'hunter2'").unwrap_err().to_string().contains("hunter2"));
}
