//! The source has the shape that `docs/architecture.md` says.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|ending| *ending == "rs").map(|_| path.into())),
    }
}

/// The words that follow each `crate::`, in a group or alone.
fn imports(source: &str) -> impl Iterator<Item = &str> {
    source.split("crate::").skip(1).flat_map(|rest| {
        let paths =
            rest.strip_prefix('{').map_or(rest.split(',').next(), |group| group.split('}').next()).unwrap();
        paths
            .split(',')
            .map(|path| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap())
    })
}

#[test]
fn imports_run_down_the_table_and_every_file_opens_with_its_job() {
    let page = fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let table = page.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows = table.lines().filter_map(|line| line.strip_prefix("| `")?.split("` |").next());
    let order: Vec<_> = rows.flat_map(|row| row.split("`, `")).collect();
    let rank = |module: &str| order.iter().position(|listed| *listed == module);
    let root = Path::new(ROOT).join("src");
    for file in sources(&root) {
        let (source, top) =
            (fs::read_to_string(&file).unwrap(), file.strip_prefix(&root).unwrap().iter().next().unwrap());
        let module = top.to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main", "fuzz"].contains(&module) || file.to_str().unwrap().ends_with("tests.rs") {
            continue;
        }
        assert!(
            source.starts_with("//!") && rank(module).is_some(),
            "{file:?} has no opening comment, or is not in the table"
        );
        for import in imports(&source).filter(|import| rank(import).is_some()) {
            assert!(rank(import) >= rank(module), "{file:?} imports `{import}`, which stands above it");
        }
    }
}

#[test]
fn every_file_that_the_page_names_exists() {
    let page = fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let named: Vec<_> = page.split('`').filter(|word| word.ends_with(".rs")).collect();
    assert!(named.len() > 20);
    for file in named {
        assert!(Path::new(ROOT).join("src").join(file).exists(), "{file}");
    }
}

#[test]
fn no_machine_uses_a_clock_randomness_io_or_an_api_type() {
    let forbidden = [
        ("a clock", &["Instant", "SystemTime", "wall_clock", "uptime"][..]),
        ("randomness", &["rand::", "getrandom"]),
        ("tasks or I/O", &["crate::runtime", "tokio", "std::fs", "std::net", "std::thread", "async "]),
        (
            "an API type",
            &["utoipa", "clap", "axum", "deny_unknown_fields", "::types::", "::query::", "crate::api"],
        ),
        (
            "a part of the running node",
            &["crate::dispatch", "crate::proxy", "crate::gossip", "crate::events"],
        ),
    ];
    let root = Path::new(ROOT).join("src");
    let is_machine = |file: &PathBuf| {
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        path.contains("/machine")
            && !["tests.rs", "rig.rs", "sandbox.rs"]
                .iter()
                .any(|only_for_tests| path.ends_with(only_for_tests))
    };
    let machines: Vec<_> = sources(&root).into_iter().filter(is_machine).collect();
    assert!(machines.len() > 20);
    for file in machines {
        let source = fs::read_to_string(&file).unwrap();
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for line in code.lines().filter(|line| !line.trim_start().starts_with("//")) {
            for (what, words) in forbidden {
                assert!(!words.iter().any(|word| line.contains(word)), "{file:?} uses {what}: {line}");
            }
        }
    }
}

#[test]
fn the_clusters_logic_gets_time_randomness_tasks_sockets_and_files_only_from_the_runtime() {
    let forbidden = [
        "tokio::time",
        "std::time::Instant",
        "Instant}",
        "SystemTime",
        "rand::random",
        "rand::rng(",
        "getrandom",
        "tokio::spawn",
        "tokio::task::",
        "tokio::runtime",
        "thread::spawn",
        "thread::Builder",
        "thread::sleep",
        "tokio::net",
        "tokio::fs",
        "std::fs::File",
        "std::fs::read",
        "std::fs::{",
        "tempfile::",
        "tokio::select",
        "TokioExecutor",
        "tokio_util::task::AbortOnDropHandle",
    ];
    let exempt = [
        "runtime/",
        "cli/",
        "config/",
        "process/",
        "proxy/tls.rs",
        "telemetry/log.rs",
        "store/backup/restore.rs",
    ];
    let root = Path::new(ROOT).join("src");
    let mut checked = 0;
    for file in sources(&root) {
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        if exempt.iter().any(|prefix| path.starts_with(prefix))
            || path.ends_with("tests.rs")
            || path.ends_with("fuzz.rs")
        {
            continue;
        }
        let source = fs::read_to_string(&file).unwrap();
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for line in code
            .lines()
            .filter(|line| !line.trim_start().starts_with("//") && !line.contains("crate::runtime"))
        {
            assert!(
                !forbidden.iter().any(|word| line.contains(word)),
                "{path} goes around `runtime`: {line}"
            );
            // A machine may not import `runtime`, and the simulator finds any dependence of its rows on hash order.
            let is_unseeded = line.contains("std::collections") && line.contains("Hash");
            assert!(!is_unseeded || path.contains("/machine"), "{path} needs `runtime`'s hash maps: {line}");
        }
        checked += 1;
    }
    assert!(checked > 150);
}
