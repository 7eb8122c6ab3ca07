//! Switches on the disk and thread faults of `tests/faults.c` in one node.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use super::{Launch, Node};

/// Built under a temporary name and then renamed, since test processes may run side by side.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults.c");
    let mut compiler = std::process::Command::new("cc");
    assert!(compiler.args(["-shared", "-fPIC", source, "-o"]).arg(&built).status().unwrap().success());
    let library = built.with_file_name("faults.so");
    built.persist(&library).unwrap();
    library
});

impl Launch {
    /// The node must have a disk.
    pub fn with_faults(self) -> Self {
        let switches = self.data_dir().parent().unwrap().to_owned();
        self.env("LD_PRELOAD", LIBRARY.display()).env("FAULTS", switches.display())
    }
}

impl Node {
    /// The file that switches a fault on.
    pub fn fault(&self, name: &str) -> PathBuf {
        self.launch.data_dir().with_file_name(name)
    }

    pub fn begin_fault(&self, name: &str) {
        File::create(self.fault(name)).unwrap();
    }

    pub fn end_fault(&self, name: &str) {
        fs::remove_file(self.fault(name)).unwrap();
    }

    /// Zeroes the journal's bytes that only a failed sync covered, as a power failure would. The `trace` must be on.
    pub fn lose_what_failed_to_sync(&self) {
        let (mut dirty, mut lost) = (BTreeSet::new(), BTreeSet::new());
        let trace = fs::read_to_string(self.fault("trace")).unwrap();
        assert!(trace.contains("failed "));
        for line in trace.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["write", file, offset, size] => {
                    let (offset, size) = (offset.parse::<u64>().unwrap(), size.parse::<u64>().unwrap());
                    dirty.extend((offset..offset + size).map(|byte| (file, byte)));
                }
                ["failed", _] => lost.append(&mut dirty),
                _ => lost = &lost - &std::mem::take(&mut dirty),
            }
        }
        for (file, byte) in lost {
            File::options().write(true).open(file).unwrap().write_all_at(&[0], byte).unwrap();
        }
    }
}
