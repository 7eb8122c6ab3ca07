"""The OpenAPI document, against the tools that read it."""

import json
import re
import shutil
import sys
from pathlib import Path

from lab import Lab, run

from .shop import TOKEN, Shop

TOURS = Path(__file__).parent / "tours"


def generated(lab: Lab) -> None:
    """Python, TypeScript and Go clients are generated with no warning, and drive a live cluster"""
    shop, here = Shop(lab), lab.directory
    variables = {"API": shop.api, "TOKEN": TOKEN}
    for name in ["openapi.json", "openapi-3.0.json"]:
        document = shop.ask("GET", f"/{name}")
        (here / name).write_text(json.dumps(document))
        run("openapi-spec-validator", here / name)
        for operation in (operation for path in document["paths"].values() for operation in path.values()):
            assert re.fullmatch("[a-z_]+", operation["operationId"]), operation
            assert operation["tags"] and operation["summary"] and operation["security"], operation
            assert '"example"' in json.dumps(operation), operation["operationId"]

        python = here / f"python-{name}"
        python.mkdir()
        options = ["--meta=none", "--fail-on-warning", f"--output-path={python}/ringway_client"]
        run("openapi-python-client", "generate", f"--path={here / name}", *options)
        run(
            sys.executable,
            TOURS / "tour.py",
            cwd=python,
            variables={"PYTHONPATH": str(python), "RUN": python.name, **variables},
        )

        typescript = here / f"typescript-{name}"
        generate("typescript-fetch", here / name, typescript)
        shutil.copy(TOURS / "tour.ts", typescript)
        # Under `--strict`, the generator's own helpers need a later TypeScript than Debian has.
        run(
            "tsc",
            *[
                "--strict",
                "--noImplicitAny",
                "false",
                "--target",
                "es2020",
                "--module",
                "commonjs",
                "tour.ts",
            ],
            cwd=typescript,
        )
        run("node", "tour.js", cwd=typescript, variables={"RUN": typescript.name, **variables})

    go = here / "go"
    generate("go", here / "openapi-3.0.json", go / "client", "--additional-properties=withGoMod=false")
    shutil.copy(TOURS / "tour.go", go)
    (go / "go.mod").write_text("module example.test/ringway\n\ngo 1.18\n")
    run("go", "run", ".", cwd=go, variables={"RUN": "go", "GOPROXY": "off", "CGO_ENABLED": "0", **variables})


def generate(language: str, document: Path, output: Path, *options: str) -> None:
    said = run("openapi-generator-cli", "generate", "-g", language, "-i", document, "-o", output, *options)
    # Of any 3.1 document, it says that its support for that version is in beta.
    assert not [line for line in said.splitlines() if re.search("WARN|ERROR", line) and "beta" not in line], (
        said
    )


def fuzzed(lab: Lab) -> None:
    """schemathesis finds no 500, and no reply outside the document"""
    shop = Shop(lab)
    shop.buy("alice", 1, "8e03978e")
    # An outside service that is down, or a node that cannot be reached, is a 503 that the document has.
    config = lab.file("""
        checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]
        parameters."query.wait" = "10ms"
    """)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = f"--seed=7 --max-examples=20 --phases=examples,coverage,fuzzing --checks={checks}"
    options += " --generation-database=none --request-timeout=30"
    # One never ends, and the others would take the cluster apart under the rest.
    skipped = [
        f"--exclude-operation-id={name}" for name in ["follow_events", "retire_member", "drain_member"]
    ]
    header = f"--header=Authorization: Bearer {TOKEN}"
    said = run(
        "schemathesis",
        f"--config-file={config}",
        "run",
        f"{shop.api}/openapi.json",
        header,
        *options.split(),
        *skipped,
        cwd=lab.directory,
    )
    print(said[said.rindex("Test cases:") :].strip())
