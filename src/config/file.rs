//! Reads and validates the config file. An error in a setting gives the file, line and column.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use toml::Spanned;

use super::{Config, DEFAULT_POLICY, KeySource, Mode, Name};

const MAX_FILE_SIZE: u64 = 4 << 20;

/// An error in the file.
struct FileError {
    /// The byte range of the faulty text.
    at: Range<usize>,
    /// What is wrong, and how to fix it.
    message: String,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the config file {}", path.display()))?;
        ensure!(bytes.len() as u64 <= MAX_FILE_SIZE, "{} is larger than the limit of 4 MiB", path.display());
        let text =
            String::from_utf8(bytes).with_context(|| format!("{} must be saved as UTF-8", path.display()))?;
        Self::parse(&text, path)
    }

    /// Parses the contents of the file at `path`. Relative paths in `text` start from that file's directory.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let mut config = toml::from_str::<Self>(text)
            .map_err(|error| FileError {
                at: error.span().unwrap_or_default(),
                message: error.message().into(),
            })
            .and_then(|config| {
                config
                    .check_routes()
                    .and(config.check_references())
                    .and(config.check_releases())
                    .map(|()| config)
            })
            .map_err(|error| error.locate(text, path))?;
        let directory = path.parent().unwrap_or(path);
        for role in config.roles.values_mut() {
            role.directory = std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.into()));
        }
        let ca_files = config.services.values_mut().filter_map(|service| service.ca_file.as_mut());
        let tls_tables = config.tls.iter_mut().chain(&mut config.api_tls);
        let tls_files = tls_tables.flat_map(|tls| [&mut tls.cert, &mut tls.key]);
        for file in tls_files.chain(ca_files) {
            *file.get_mut() = directory.join(file.get_ref());
            if !file.get_ref().exists() {
                let message = format!(
                    "there is no file {}; a relative path starts from this file's directory",
                    file.get_ref().display()
                );
                return Err(FileError { at: file.span(), message }.locate(text, path));
            }
        }
        Ok(config)
    }

    /// Checks that each named policy and service exists, and that each route's settings suit its mode.
    fn check_references(&self) -> Result<(), FileError> {
        let missing = |table, name: &Spanned<Name>| {
            Err(FileError {
                at: name.span(),
                message: format!("there is no `[{table}.{}]`; add it, or name another", name.get_ref()),
            })
        };
        let service_policies = self.services.values().map(|service| &service.policy);
        for policy in self.routes.values().map(|route| &route.policy).chain(service_policies).flatten() {
            if !self.policies.contains_key(policy.get_ref()) && policy.get_ref().as_str() != DEFAULT_POLICY {
                return missing("policies", policy);
            }
        }
        for route in self.routes.values() {
            let conflict = match route.mode {
                _ if let Some(actor) = route.actor.as_ref().filter(|_| route.mode != Mode::Actor) => Some((
                    actor.span(),
                    "only a route with `mode = \"actor\"` names an actor; set that mode, or remove `actor`",
                )),
                _ if let Some(concurrent) =
                    route.concurrent.as_ref().filter(|_| route.mode != Mode::Actor) =>
                {
                    Some((
                        concurrent.span(),
                        "only a route with `mode = \"actor\"` takes turns; set that mode, or remove `concurrent`",
                    ))
                }
                Mode::Actor if let Some(service) = &route.service => {
                    Some((service.span(), "an actor route goes to its key's owner; remove this"))
                }
                Mode::Actor
                    if let Some(key) =
                        route.key.as_ref().filter(|key| *key.get_ref() == KeySource::Affinity) =>
                {
                    Some((
                        key.span(),
                        "only a sticky route can use `affinity`; name a key that identifies the actor",
                    ))
                }
                Mode::Sticky | Mode::Actor => route.role.as_ref().map(|role| {
                    (
                        role.span(),
                        "only a route with `mode = \"leader\"` has a role; set that mode, or remove `role`",
                    )
                }),
                Mode::Leader => {
                    let other_target =
                        route.key.as_ref().map(Spanned::span).or(route.service.as_ref().map(Spanned::span));
                    other_target.map(|at| (at, "a leader route goes to its role's leader; remove this"))
                }
            };
            if let Some((at, message)) = conflict {
                return Err(FileError { at, message: message.into() });
            }
            match (&route.service, &route.key) {
                (Some(service), _) if !self.services.contains_key(service.get_ref()) => {
                    return missing("services", service);
                }
                (Some(_), Some(key)) => {
                    return Err(FileError {
                        at: key.span(),
                        message: "a route to a service has no owner to find; remove its `key`".into(),
                    });
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks that only a route with keys releases them, and that the routes of one actor agree on how.
    fn check_releases(&self) -> Result<(), FileError> {
        let mut by_actor = std::collections::BTreeMap::new();
        for (name, route) in &self.routes {
            let fault = match (&route.on_release, &route.release_after) {
                (None, Some(time)) => Some((
                    time.span(),
                    "a key is released only if the route has `on_release`; add that, or remove this",
                )),
                (Some(path), _) if route.mode == Mode::Leader || route.service.is_some() => {
                    Some((path.span(), "this route has no keys to release; remove this"))
                }
                (Some(path), _) if let Some(actor) = route.actor_name(name) => {
                    let is_same = *by_actor.entry(actor).or_insert(route.release()) == route.release();
                    (!is_same).then(|| (path.span(), "another route of this actor has another `on_release` or `release_after`; set them on one route only"))
                }
                _ => None,
            };
            if let Some((at, message)) = fault {
                return Err(FileError { at, message: message.into() });
            }
        }
        Ok(())
    }

    /// Checks that no two routes match the same paths, and that each `path:` key names a parameter of its route.
    fn check_routes(&self) -> Result<(), FileError> {
        let mut shapes = std::collections::HashMap::new();
        for (name, route) in &self.routes {
            if let Some(other_route) = shapes.insert(route.path.get_ref().shape(), name) {
                let message = format!(
                    "the routes `{other_route}` and `{name}` match the same paths; change or remove one"
                );
                return Err(FileError { at: route.path.span(), message });
            }
            if let Some(key) = &route.key
                && let KeySource::Path(parameter) = key.get_ref()
                && route.path.get_ref().position_of(parameter).is_none()
            {
                let message = format!(
                    "the route's path has no `{{{parameter}}}`; add it, or take the key from elsewhere"
                );
                return Err(FileError { at: key.span(), message });
            }
        }
        Ok(())
    }
}

impl FileError {
    /// Formats the error as `file:line:column: message`. The line's text is left out, because it might hold a
    /// misplaced secret that would then be logged.
    fn locate(self, text: &str, path: &Path) -> anyhow::Error {
        let before = &text[..text.floor_char_boundary(self.at.start)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        anyhow!(
            "{}:{line}:{column}: {}",
            path.display(),
            self.message.trim().replace("expected a sequence", "expected a list, in square brackets")
        )
    }
}
