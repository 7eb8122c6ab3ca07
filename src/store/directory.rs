//! The data directory: locked, private to its owner, and labelled with its format and whose it is.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::config::Name;

pub const FORMAT: u64 = 3;
const LABEL: &str = "ringway.json";
pub const REPLICA: &str = "replica.redb";

pub struct DataDirectory {
    pub path: PathBuf,
    /// The directory itself, held open and locked.
    handle: File,
    label: Label,
}

#[derive(Serialize, Deserialize)]
struct Label {
    format: u64,
    cluster: Name,
    node: Name,
    /// 0 until the directory has held a replica.
    store: u64,
}

impl DataDirectory {
    /// A directory that is refused is left untouched.
    pub fn open(path: &Path, cluster: &Name, node: &Name) -> Result<Self> {
        let shown = path.display();
        let remedy = || {
            format!(
                "cannot use the data directory {shown}; choose another with --data-dir, or pass --no-store"
            )
        };
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(remedy)?;
        let handle = File::open(path).with_context(remedy)?;
        ensure!(
            handle.try_lock().is_ok(),
            "another process is using {shown}; give each node its own --data-dir"
        );

        let fresh = Label { format: FORMAT, cluster: cluster.clone(), node: node.clone(), store: 0 };
        let label = match fs::read(path.join(LABEL)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.join(REPLICA).exists() => fresh,
            read => {
                let unreadable = || {
                    format!("cannot read {shown}/{LABEL}; move the directory away to rejoin as a new replica")
                };
                let json: serde_json::Value =
                    serde_json::from_slice(&read.with_context(unreadable)?).with_context(unreadable)?;
                let format = json["format"].as_u64().with_context(unreadable)?;
                ensure!(
                    format <= FORMAT,
                    "{shown} is in format {format}, and this version reads up to {FORMAT}; upgrade Ringway"
                );
                Some(Label::deserialize(json).with_context(unreadable)?)
                    .filter(|label| label.store != 0)
                    .unwrap_or(fresh)
            }
        };
        ensure!(
            (&label.cluster, &label.node) == (cluster, node),
            "{shown} belongs to the node `{}` of the cluster `{}`; use that --name and --cluster, or another --data-dir",
            label.node,
            label.cluster
        );
        // The files are private in any case, so a directory that is shared or is someone else's stays as it is.
        if fs::read_dir(path).with_context(remedy)?.next().is_none() {
            let _ = handle.set_permissions(Permissions::from_mode(0o700));
        }
        // Before the replica is upgraded, so that no earlier version opens one that is halfway.
        let directory = Self { path: path.into(), handle, label: Label { format: FORMAT, ..label } };
        directory.save_label().with_context(remedy)?;
        Ok(directory)
    }

    /// Locks a directory that is only to be read, and gives its store's id.
    pub(super) fn borrow(path: &Path) -> Result<(File, u64)> {
        let handle = File::open(path)?;
        ensure!(handle.try_lock().is_ok(), "a node is using it; stop that first");
        let label =
            fs::read(path.join(LABEL)).ok().and_then(|json| serde_json::from_slice::<Label>(&json).ok());
        let label = label
            .filter(|label| label.store != 0 && path.join(REPLICA).exists())
            .context("it holds no replica")?;
        ensure!(label.format <= FORMAT, "it is in format {}; upgrade Ringway", label.format);
        Ok((handle, label.store))
    }

    pub fn store(&self) -> u64 {
        self.label.store
    }

    /// From now on the directory serves this store and no other.
    pub fn bind(&mut self, store: u64) -> io::Result<()> {
        if self.label.store == store {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.label.store, store);
        self.save_label().inspect_err(|_| self.label.store = before)
    }

    /// Creates the file if there is none.
    pub fn replica_file(&self) -> io::Result<PathBuf> {
        let path = self.path.join(REPLICA);
        File::options()
            .append(true)
            .create(true)
            .open(&path)?
            .set_permissions(Permissions::from_mode(0o600))?;
        self.handle.sync_all()?;
        Ok(path)
    }

    pub fn set_replica_aside(&self) -> io::Result<PathBuf> {
        let aside = self.path.join(format!("damaged-{}", crate::process::wall_clock()));
        DirBuilder::new().mode(0o700).create(&aside)?;
        // This first, since it holds the replica's id.
        fs::rename(self.path.join(REPLICA), aside.join(REPLICA))?;
        for file in
            fs::read_dir(&self.path)?.flatten().filter(|file| super::journal::is_journal_file(&file.path()))
        {
            fs::rename(file.path(), aside.join(file.file_name()))?;
        }
        Ok(aside)
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let space = nix::sys::statvfs::fstatvfs(&self.handle)?;
        Ok(space.blocks_available() as u64 * space.fragment_size() as u64)
    }

    fn save_label(&self) -> io::Result<()> {
        let text = serde_json::to_string_pretty(&self.label)? + "\n";
        // A node must be able to start on a full disk.
        if fs::read_to_string(self.path.join(LABEL)).is_ok_and(|saved| saved == text) {
            return Ok(());
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(self.path.join(LABEL))?;
        self.handle.sync_all()
    }
}
