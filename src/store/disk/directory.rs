//! The data directory. It is locked against other processes and private to its owner. A label file records its data
//! format, and the node, cluster and store that it belongs to.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::runtime::fs::{self, File};

/// The data format that this version writes. `store::migrate` upgrades earlier formats.
pub const FORMAT: u64 = 4;
const LABEL_FILE: &str = "ringway.json";
pub const REPLICA: &str = "replica.redb";

pub struct DataDirectory {
    pub path: PathBuf,
    /// The open directory, which holds the lock.
    handle: File,
    /// A copy of the label that is on the disk. Readers never wait for a write.
    label: ArcSwap<Label>,
    /// A lock that serializes changes to the label.
    label_write_lock: Mutex<()>,
}

/// The contents of [`LABEL_FILE`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Label {
    format: u64,
    cluster: Name,
    node: Name,
    /// The id of the store that the replica belongs to, or 0 if the directory has never held a replica.
    store: u64,
    /// The id of the store that the node has heard of, even as a spare, or 0. A node that knows of a store never
    /// founds another store.
    #[serde(default)]
    known_store: u64,
    /// Whether the node was retired when it last heard from the store. This lets a restarted node start as retired.
    #[serde(default)]
    is_retired: bool,
}

impl DataDirectory {
    /// Creates the directory if necessary, locks it and checks its label. A directory that is refused is left
    /// unchanged.
    pub fn open(path: &Path, cluster: &Name, node: &Name) -> Result<Self> {
        let shown = path.display();
        let remedy = || {
            format!(
                "cannot use the data directory {shown}; choose another with --data-dir, or pass --no-store"
            )
        };
        fs::create_directory(path).with_context(remedy)?;
        let handle = File::open(path).with_context(remedy)?;
        ensure!(
            handle.try_lock().is_ok(),
            "another process is using {shown}; give each node its own --data-dir"
        );

        let fresh = Label {
            format: FORMAT,
            cluster: cluster.clone(),
            node: node.clone(),
            store: 0,
            known_store: 0,
            is_retired: false,
        };
        let label = match fs::read(path.join(LABEL_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !fs::exists(&path.join(REPLICA)) => {
                fresh
            }
            read => {
                let unreadable = || {
                    format!(
                        "cannot read {shown}/{LABEL_FILE}; move the directory away to rejoin as a new replica"
                    )
                };
                let json: serde_json::Value =
                    serde_json::from_slice(&read.with_context(unreadable)?).with_context(unreadable)?;
                let format = json["format"].as_u64().with_context(unreadable)?;
                ensure!(
                    format <= FORMAT,
                    "{shown} is in format {format}, and this version reads up to {FORMAT}; upgrade Ringway"
                );
                match Label::deserialize(json).with_context(unreadable)? {
                    label if label.store != 0 || (&label.cluster, &label.node) == (cluster, node) => label,
                    // A directory that has never held a replica may pass to a node with another name.
                    label if label.cluster == *cluster => Label { known_store: label.known_store, ..fresh },
                    _ => fresh,
                }
            }
        };
        ensure!(
            (&label.cluster, &label.node) == (cluster, node),
            "{shown} belongs to the node `{}` of the cluster `{}`; use that --name and --cluster, or another --data-dir",
            label.node,
            label.cluster
        );
        // Restrict only an empty directory, and ignore a failure. The directory may be shared or belong to another
        // user, and the files in it are private anyway.
        if fs::list(path).with_context(remedy)?.is_empty() {
            let _ = handle.set_permissions(Permissions::from_mode(0o700));
        }
        // Record the new format before the replica is upgraded, so that an earlier version never opens a partly
        // upgraded replica.
        let label = Label { format: FORMAT, ..label };
        let directory = Self {
            path: path.into(),
            handle,
            label: ArcSwap::from_pointee(label.clone()),
            label_write_lock: Mutex::default(),
        };
        directory.save_label(&label).with_context(remedy)?;
        Ok(directory)
    }

    /// Locks a directory for reading only. Returns the handle that holds the lock, and the store's id.
    pub fn borrow(path: &Path) -> Result<(File, u64)> {
        let handle = File::open(path)?;
        ensure!(handle.try_lock().is_ok(), "a node is using the directory; stop that first");
        let label =
            fs::read(path.join(LABEL_FILE)).ok().and_then(|json| serde_json::from_slice::<Label>(&json).ok());
        let label = label
            .filter(|label| label.store != 0 && fs::exists(&path.join(REPLICA)))
            .context("the directory holds no replica")?;
        ensure!(label.format <= FORMAT, "the directory is in format {}; upgrade Ringway", label.format);
        Ok((handle, label.store))
    }

    /// Returns the id of the store whose replica the directory holds, or 0.
    pub fn store(&self) -> u64 {
        self.label.load().store
    }

    /// Returns the id of the store that this node belongs to, or 0.
    pub fn known_store(&self) -> u64 {
        let label = self.label.load();
        if label.store == 0 { label.known_store } else { label.store }
    }

    pub fn is_retired(&self) -> bool {
        self.label.load().is_retired
    }

    /// Records that the directory holds a replica of `store`. It may never hold a replica of another store.
    pub fn bind(&self, store: u64) -> io::Result<()> {
        self.relabel(|label| label.store = store)
    }

    pub fn remember_store(&self, store: u64) -> io::Result<()> {
        self.relabel(|label| label.known_store = store)
    }

    pub fn remember_retirement(&self, is_retired: bool) -> io::Result<()> {
        self.relabel(|label| label.is_retired = is_retired)
    }

    fn relabel(&self, change: impl FnOnce(&mut Label)) -> io::Result<()> {
        let _guard = self.label_write_lock.lock();
        let mut label = Label::clone(&self.label.load());
        change(&mut label);
        if label != **self.label.load() {
            self.save_label(&label)?;
            self.label.store(label.into());
        }
        Ok(())
    }

    /// Returns the path of the redb file, after creating the file if necessary and making it private.
    pub fn replica_file(&self) -> io::Result<PathBuf> {
        let path = self.path.join(REPLICA);
        fs::open_or_create(&path)?.set_permissions(Permissions::from_mode(0o600))?;
        self.handle.sync_all()?;
        Ok(path)
    }

    /// Moves a damaged replica's files into a new subdirectory, and returns the subdirectory's path.
    pub fn set_replica_aside(&self) -> io::Result<PathBuf> {
        let aside = self.path.join(format!("damaged-{}", crate::runtime::wall_clock()));
        fs::create_directory(&aside)?;
        // Move the redb file first, because it holds the replica's id. After a crash here, the node starts as a new
        // replica.
        fs::rename(self.path.join(REPLICA), aside.join(REPLICA))?;
        self.handle.sync_all()?;
        for file in fs::list(&self.path)?.iter().filter(|file| super::journal::is_journal_file(file)) {
            fs::rename(file, aside.join(file.file_name().unwrap_or_default()))?;
        }
        Ok(aside)
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        fs::free_space(&self.handle)
    }

    /// Replaces the label file atomically, and syncs it.
    fn save_label(&self, label: &Label) -> io::Result<()> {
        let text = serde_json::to_string_pretty(label)? + "\n";
        let path = self.path.join(LABEL_FILE);
        // Do not rewrite an unchanged label, because a node must be able to start on a full disk. Sync the directory
        // even then, because an earlier attempt may have failed to.
        if !fs::read(&path).is_ok_and(|saved| saved == text.as_bytes()) {
            fs::replace(&path, text.as_bytes())?;
        }
        self.handle.sync_all()
    }
}
