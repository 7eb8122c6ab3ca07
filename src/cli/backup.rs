//! `ringway backup` and `ringway restore`.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use http::Method;
use serde_json::json;

use super::client;
use super::output::progress;
use crate::config::Name;
use crate::node;
use crate::process::print;
use crate::store::{self, RestoreTarget};

#[derive(clap::Args)]
pub struct Backup {
    /// The file to write, which must not exist yet. The file appears only when the backup is complete
    file: PathBuf,
    #[command(flatten)]
    client: client::Options,
}

pub async fn back_up(Backup { file, client }: Backup) -> Result<()> {
    let client = client.connect()?;
    let shown = file.display();
    ensure!(!file.exists(), "{shown} already exists; choose another name");
    let directory = std::path::absolute(&file)?.parent().map(PathBuf::from).unwrap_or_default();
    let mut partial = tempfile::NamedTempFile::new_in(&directory)
        .with_context(|| format!("cannot write to {}", directory.display()))?;
    let mut reply = client.send(Method::GET, "/v1/backup", &()).await?;
    let bar = progress("Backing up");
    while let Some(bytes) = reply.chunk().await.context("the backup was cut off; try again")? {
        partial.write_all(&bytes).with_context(|| format!("cannot write {shown}"))?;
        bar.inc(bytes.len() as u64);
    }
    let size = bar.position();
    bar.set_message("Checking");
    partial.as_file().sync_all()?;
    let (label, rows) = store::verify_backup(BufReader::new(partial.reopen()?))
        .context("the backup did not arrive whole; try again")?;
    partial.persist_noclobber(&file)?;
    File::open(directory)?.sync_all()?;
    drop(bar);
    client.show(
        &json!({ "file": shown.to_string(), "bytes": size, "rows": rows, "taken": label.taken }),
        |_| {
            print(format_args!("Wrote and checked {shown}: {}, as of {}.", ByteSize(size), label.taken));
        },
    )
}

#[derive(clap::Args)]
pub struct Restore {
    /// A backup file, or the data directory of a stopped node that was a voter. The source is not changed
    source: PathBuf,
    /// A new or empty directory for the new store's first replica
    #[arg(long, env = "RINGWAY_DATA_DIR", value_name = "DIR", default_value = "ringway-data")]
    data_dir: PathBuf,
    /// The name of the node that will use the new data directory [default: the host name]
    #[arg(long, env = "RINGWAY_NAME")]
    name: Option<Name>,
    /// The name of the cluster
    #[arg(long, env = "RINGWAY_CLUSTER", value_name = "NAME", default_value = "ringway")]
    cluster: Name,
    /// Print the result as JSON, for scripts
    #[arg(long)]
    json: bool,
}

pub async fn restore(Restore { source, data_dir, name, cluster, json }: Restore) -> Result<()> {
    let node = name.map_or_else(node::host_name, Ok)?;
    let bar = progress("Restoring");
    let target = RestoreTarget { data_dir: &data_dir, cluster: &cluster, node: &node };
    let label = store::restore(&source, target, node::machines(), move |size| bar.inc(size)).await?;
    let shown = data_dir.display();
    print(match json {
        true => {
            json!({ "data_dir": shown.to_string(), "name": node, "cluster": cluster, "taken": label.taken })
                .to_string()
        }
        false => format!(
            "The store is restored into {shown}. Take these steps next:\n\
             1. Stop every node of the old store, and move its data directory away.\n\
             2. Start {node} with --name {node} --cluster {cluster} --data-dir {shown}, and then start the other nodes.\n\
             3. Queues and sagas are paused, because they may repeat work. Resume them with `ringway queue resume` and `ringway saga resume-restored`."
        ),
    });
    Ok(())
}
