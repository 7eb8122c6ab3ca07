"""Actors that keep state. nginx plays their app, so that the app costs little."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

from lab import HEADLINES, Lab, Settings, free_port, print_rates, print_table, ratio, take_turns, until

from . import wrk
from .contenders import Node, await_ring, fetch, run_nginx
from .rivals import VALUE, Etcd
from .traffic import Traffic

LUA_MODULES = [Path(f"/usr/lib/nginx/modules/{name}_module.so") for name in ["ndk_http", "ngx_http_lua"]]
STATE = f'"{VALUE[2:]}"'
ROUTES = """
routes.saves = { path = '/saves/{id}', key = 'path:id', mode = 'actor' }
routes.turns = { path = '/turns/{id}', key = 'path:id', mode = 'actor' }
routes.rooms = { path = '/rooms/{id}', key = 'path:id', mode = 'actor', on_release = '/internal/release' }
routes.orders = { path = '/orders', mode = 'actor', actor = 'rooms' }
[routes.keyed]
path = '/keyed/{id}'
key = 'path:id'
mode = 'actor'
dedupes = true
idempotency = { caller = 'none', required = true }
"""
# In the locations, API stands for the app's own node.
APP = f"""
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_set_header Host localhost;
    proxy_pass_request_headers off;
    # This app has its state in memory, and the caller's header stands for the cached version.
    location /saves/ {{
        proxy_pass http://API/v1/actors/saves/; proxy_method PUT;
        proxy_set_body '{{"state": {STATE}, "version": $http_version, "fence": $http_ringway_fence}}';
    }}
    location /v1/ {{ internal; proxy_pass http://API; }}
    location ~ ^/(turns|keyed)/ {{ content_by_lua_block {{
        local url, turn = "/v1/actors" .. ngx.var.uri, ngx.var.http_ringway_turn
        local read = ngx.location.capture(url, {{ args = "turn=" .. turn }})
        local body = '{{"state": {STATE}, "turn": "' .. turn .. '"}}'
        local save = ngx.location.capture(url, {{ method = ngx.HTTP_PUT, body = body }})
        ngx.status, ngx.header.content_length = math.max(read.status, save.status), #save.body
        ngx.print(save.body)
    }} }}
    location /internal/release {{ content_by_lua_block {{
        ngx.req.read_body()
        local states = {{}}
        for key in ngx.req.get_body_data():gmatch('"key":("[^"]*")') do
            states[#states + 1] = key .. ': {STATE}'
        end
        ngx.print('{{"states": {{', table.concat(states, ","), '}}}}')
    }} }}
    location / {{ return 200; }}
"""
ACTIVE_KEYS = 100_000
_runs = itertools.count()


def start_cluster(lab: Lab) -> list[Node]:
    ports, nodes = [free_port() for _ in range(3)], list[Node]()
    for number, port in enumerate(ports):
        nodes.append(Node(lab, f"n{number}", port, nodes, ROUTES, None, expect=3))
    apps = "".join(
        f"""upstream api{port} {{ server 127.0.0.1:{node.api};
            keepalive 128; keepalive_requests 1000000000; }}
        server {{ listen 127.0.0.1:{port}; {APP.replace("API", f"api{port}")} }}"""
        for node, port in zip(nodes, ports, strict=True)
    )
    run_nginx(lab, ports[0], apps, None, LUA_MODULES)
    await_ring(nodes, 3)
    until("all stand", lambda: len(nodes[0].ask("/v1/roles/primary").get("candidates", [])) == 3)
    return nodes


def saves(settings: Settings) -> None:
    """Turns that each save 256 bytes of state, through each of three nodes in turn, beside etcd's puts"""
    with Lab(settings) as lab:
        nodes, etcd = start_cluster(lab), Etcd(lab)

        def turns(route: str, key: str, headers: str) -> Callable[[], float]:
            """`key` and `headers` are Lua expressions in `n`. RUN stands for a new number in each run."""

            def through(node: Node) -> float:
                request = f'wrk.format("POST", "/{route}/" .. {key}, {headers})'
                script = wrk.stream(request.replace("RUN", str(next(_runs))))
                return wrk.run(lab, node.port, script, 64, settings.seconds).rate

            return lambda: mean(map(through, nodes))

        # wrk makes one request that it never sends, so the count begins at 1.
        key, version = f"(n - 1) % {wrk.KEYS}", f"math.floor((n - 1) / {wrk.KEYS})"
        contenders: dict[str, Callable[[], float]] = {
            # The caller knows the versions only of new keys.
            "save with a version": turns("saves", f'"RUN-" .. {key}', f"{{ Version = {version} }}"),
            "read, and save with a turn": turns("turns", key, "{}"),
            "the same with an idempotency key": turns("keyed", key, '{ ["Idempotency-Key"] = "RUN-" .. n }'),
            "etcd": partial(etcd.puts, 64),
        }
        rates = take_turns(min(settings.rounds, 3), contenders)
        versioned, plain, keyed, theirs = rates.values()
        HEADLINES["Actor turns that read and save, against etcd's puts"] = ratio(plain, theirs)[0]
        print_rates(rates, "etcd")
        print(f"With a read and a turn, against a version: {ratio(plain, versioned)[1]}")
        print(f"With an idempotency key, against without: {ratio(keyed, plain)[1]}")


def release(settings: Settings) -> None:
    """A node with 100,000 active keys drains, under 500 actor requests a second"""
    with Lab(settings) as lab:
        nodes = start_cluster(lab)
        drained = nodes[1]

        def metric(series: str) -> int:
            lines = fetch(drained.api, "/metrics").decode().splitlines()
            return sum(int(line.split()[-1]) for line in lines if line.startswith(f"ringway_{series}"))

        while metric("active_keys") < ACTIVE_KEYS:
            script = wrk.stream(f'wrk.format("GET", "/rooms/{next(_runs)}-" .. n)')
            wrk.run(lab, drained.port, script, 64, 1)
        with Traffic([node.port for node in nodes], 500) as traffic:
            time.sleep(2)
            keys, began = metric("active_keys"), time.monotonic()
            while "unfinished" in nodes[0].tell("POST", f"/v1/members/{drained.name}/drain"):
                pass
            seconds = time.monotonic() - began
            time.sleep(1)
        released = metric('keys_released_total{outcome="released"}')
        failed = sum(sent.status != 200 for sent in traffic.exchanges)
        slowest = max(sent.seconds for sent in traffic.exchanges)
        print_table(
            ["active keys", "released", "drain", "requests", "failed", "slowest"],
            [
                [
                    f"{keys:,}",
                    f"{released:,}",
                    f"{seconds:.1f} s",
                    f"{len(traffic.exchanges):,}",
                    failed,
                    f"{slowest * 1000:.0f} ms",
                ]
            ],
        )
