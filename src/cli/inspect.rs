//! `lookup`, `events` and `ready`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use http::Method;

use super::client;
use super::client::{Client, escaped};
use crate::api::Owners;
use crate::process::print;

#[derive(clap::Args)]
pub struct Lookup {
    /// The key, as plain bytes with nothing encoded
    key: OsString,
    /// How many members to name: the owner, then those that would inherit the key
    #[arg(short, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    n: u32,
    #[command(flatten)]
    client: client::Options,
}

pub async fn lookup(options: Lookup) -> Result<()> {
    let (client, target) = (
        options.client.connect()?,
        format!("/v1/owners?key={}&n={}", escaped(options.key.as_bytes()), options.n),
    );
    let found: Owners = client.call(Method::GET, &target).await?;
    ensure!(!found.owners.is_empty(), "the key has no owner, since no member has a healthy app");
    client.show(&found, |found| print(found.owners.join("\n")))
}

/// Prints a line for each event, until the node stops or the reader goes away.
pub async fn events(options: client::Options) -> Result<()> {
    let mut stream = Client::new(&options.api)?.send(Method::GET, "/v1/events", &()).await?;
    let (mut unread, mut kind) = (Vec::new(), String::new());
    while let Some(bytes) = stream.chunk().await.context("the node went away")? {
        unread.extend(bytes);
        while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            let line = String::from_utf8(unread.drain(..=end).collect())?;
            match line.trim_end().split_once(": ") {
                Some(("event", name)) => kind = name.into(),
                Some(("data", data)) => {
                    let line = if options.json {
                        format!(r#"{{"event":"{kind}","data":{data}}}"#)
                    } else {
                        format!("{kind:16} {data}")
                    };
                    if writeln!(std::io::stdout(), "{line}").is_err() {
                        return Ok(());
                    }
                }
                _ => {}
            }
        }
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Ready {
    /// The node's gateway: its --listen address, or a URL
    #[arg(env = "RINGWAY_LISTEN", default_value = "127.0.0.1:8080")]
    gateway: String,
}

pub async fn ready(Ready { gateway }: Ready) -> Result<()> {
    Client::new(&gateway)?.without_token().send(Method::GET, "/_ringway/ready", &()).await?;
    print("ready");
    Ok(())
}
