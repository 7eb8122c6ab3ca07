//! `ringway lookup`, `ringway events` and `ringway ready`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use http::Method;

use super::client::{self, Client, percent_encoded};
use crate::api::Owners;
use crate::process::print;

#[derive(clap::Args)]
pub struct Lookup {
    /// The key to look up. Do not percent-encode it
    key: OsString,
    /// The number of members to list. The owner comes first, followed by the members that would inherit the key
    #[arg(short, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    n: u32,
    #[command(flatten)]
    client: client::Options,
}

pub async fn lookup(options: Lookup) -> Result<()> {
    let client = options.client.connect()?;
    let target = format!("/v1/owners?key={}&n={}", percent_encoded(options.key.as_bytes()), options.n);
    let found: Owners = client.call(Method::GET, &target).await?;
    ensure!(!found.owners.is_empty(), "the key has no owner, since no member has a healthy app");
    client.show(&found, |found| print(found.owners.join("\n")))
}

/// Prints a line for each event, until the node stops or the reader goes away.
pub async fn events(options: client::Options) -> Result<()> {
    let mut stream = Client::new(&options.api)?.send(Method::GET, "/v1/events", &()).await?;
    let mut unread = Vec::new();
    let mut kind = String::new();
    while let Some(bytes) = stream.chunk().await.context("the connection to the node was lost")? {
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
    /// The node's gateway, as its --listen address or as a URL
    #[arg(env = "RINGWAY_LISTEN", default_value = "127.0.0.1:8080")]
    gateway: String,
}

pub async fn ready(Ready { gateway }: Ready) -> Result<()> {
    Client::new(&gateway)?.without_token().send(Method::GET, "/_ringway/ready", &()).await?;
    print("ready");
    Ok(())
}
