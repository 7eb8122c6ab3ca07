"""The files in `deploy`, the metrics that its alerts read, and the crate."""

import re
import shutil
from dataclasses import replace

from lab import REPOSITORY, Lab, call, run

from .shop import Shop

DEPLOY = REPOSITORY / "deploy"


def validated(lab: Lab) -> None:
    """Metrics, alerts, the systemd unit and the manifests pass their validators"""
    shop = Shop(lab)
    shop.buy("alice", 1, "k")
    metrics = shop.ask("GET", "/metrics")
    run("promtool", "check", "metrics", stdin=metrics)
    run("promtool", "check", "rules", DEPLOY / "alerts.yaml")
    run("promtool", "test", "rules", REPOSITORY / "scripts/checks/alerts_test.yaml")
    for name in re.findall(r"ringway_\w+", (DEPLOY / "alerts.yaml").read_text()):
        assert re.search(rf"(?m)^{name}\b", metrics), f"an alert reads {name}, which no node reports"

    unit = lab.directory / "ringway.service"
    unit.write_text(
        (DEPLOY / unit.name).read_text().replace("/usr/local/bin/ringway", str(lab.settings.ringway))
    )
    assert unit.name not in (said := run("systemd-analyze", "verify", unit)), said
    run("kubernetes-validate", "--strict", DEPLOY / "kubernetes.yaml")


def installed(lab: Lab) -> None:
    """`cargo install` works from the packaged crate and from a git URL, and the binary needs no checkout"""
    target = {"CARGO_TARGET_DIR": str(REPOSITORY / "target/installed")}
    run("cargo", "package", "--locked", "--no-verify", "--allow-dirty", variables=target)
    shutil.unpack_archive(
        next(REPOSITORY.glob("target/installed/package/*.crate")), lab.directory / "crate", "gztar"
    )
    for source in [
        ["--path", str(next(lab.directory.glob("crate/*")))],
        ["--git", f"file://{REPOSITORY}", "ringway"],
    ]:
        run(
            "cargo",
            "install",
            "--debug",
            "--locked",
            "--force",
            "--root",
            lab.directory,
            *source,
            cwd=lab.directory,
            variables=target,
        )
        with Lab(replace(lab.settings, ringway=lab.directory / "bin/ringway")) as elsewhere:
            api = Shop(elsewhere).api
            for path in ["/", "/console/main.js", "/docs/", "/docs/swagger-ui-bundle.js"]:
                assert call("GET", api + path)[0] == 200, path
