//! The files of the Raft log: records that are only ever appended, with one sync for all that wait together.
//!
//! Damage must not pass for a crash, or a replica would forget what it had acknowledged. So every file
//! has one size, the redb file says which files there are, and a bad record counts as a write that never
//! finished only if a whole sector of it is still blank.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use prost::Message;

use super::disk::{Damage, Disk, damaged, put_meta};

pub const FILE_SIZE: usize = 16 << 20;
const PREFIX: &str = "journal-";
const SECTOR: usize = 512;
/// Its length, its checksum, and a checksum of those. Records are aligned to this, so it lies in one sector.
const HEAD: usize = 16;

/// Where a record lies. Later records have higher places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: u32,
    pub offset: u32,
    pub size: u32,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Files {
    #[prost(uint32, tag = "1")]
    first: u32,
    #[prost(uint32, tag = "2")]
    last: u32,
}

enum Job {
    Write(Place, Vec<u8>),
    Sync(Box<dyn FnOnce(io::Result<()>) + Send>),
    ForgetBefore(u32),
}

pub struct Journal {
    directory: PathBuf,
    damage: Damage,
    /// Where the next record goes, if it fits.
    end: Place,
    jobs: mpsc::Sender<Job>,
}

impl Journal {
    /// Gives `replay` every record, in order. The error is of the kind `InvalidData` if a file is damaged.
    pub fn open(
        directory: &Path,
        disk: &Disk,
        mut replay: impl FnMut(Place, &[u8]) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut end = Place::default();
        let mut writer = match disk.meta::<Files>("journal")? {
            None => Writer::begin_file(directory, disk, Files { first: 0, last: 0 })?,
            Some(files) => {
                for number in files.first..=files.last {
                    end =
                        replay_file(&path_of(directory, number), number, number == files.last, &mut replay)?;
                }
                let file = File::options().write(true).open(path_of(directory, files.last))?;
                // What a killed process wrote may not have reached the disk, and is about to be relied on.
                file.sync_data()?;
                Writer { directory: directory.into(), disk: disk.clone(), files, file }
            }
        };
        writer.remove_strays()?;
        let (jobs, queue) = mpsc::channel();
        std::thread::Builder::new().name("journal".into()).spawn(move || writer.run(&queue))?;
        Ok(Self { directory: directory.into(), damage: disk.damage.clone(), end, jobs })
    }

    /// The record can be read back once a later [`Self::sync`] is done. It must be smaller than a file.
    pub fn append(&mut self, record: &impl Message) -> Place {
        let size = record.encoded_len();
        let room = HEAD + size.next_multiple_of(HEAD);
        if self.end.offset as usize + room > FILE_SIZE {
            self.end = Place { file: self.end.file + 1, ..Place::default() };
        }
        let place = Place { size: size as u32, ..self.end };
        self.end.offset += room as u32;
        let mut bytes = Vec::with_capacity(room);
        bytes.resize(HEAD, 0);
        record.encode(&mut bytes).expect("a vector grows");
        let head = head_of(place, &bytes[HEAD..]);
        bytes[..HEAD].copy_from_slice(&head);
        bytes.resize(room, 0);
        // If the writer has failed, the next sync says so.
        let _ = self.jobs.send(Job::Write(place, bytes));
        place
    }

    /// Returns at once, and calls `done` from the writing thread.
    pub fn sync(&self, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        if let Err(mpsc::SendError(Job::Sync(done))) = self.jobs.send(Job::Sync(Box::new(done))) {
            done(Err(io::Error::other("the journal's thread has stopped")));
        }
    }

    pub fn read(&self, place: Place) -> io::Result<Vec<u8>> {
        self.damage.watch(|| {
            let mut bytes = vec![0; HEAD + place.size as usize];
            let file = File::open(path_of(&self.directory, place.file)).map_err(missing)?;
            file.read_exact_at(&mut bytes, place.offset.into()).map_err(missing)?;
            let record = bytes.split_off(HEAD);
            if bytes == head_of(place, &record) {
                Ok(record)
            } else {
                Err(damaged("a log entry fails its checksum"))
            }
        })
    }

    /// Removes the files before this one, or with `None` all but the last.
    pub fn forget_before(&self, file: Option<u32>) {
        let _ = self.jobs.send(Job::ForgetBefore(file.unwrap_or(self.end.file)));
    }
}

pub fn is_journal_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
}

fn path_of(directory: &Path, file: u32) -> PathBuf {
    directory.join(format!("{PREFIX}{file:010}"))
}

fn missing(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => damaged("a part of the log is missing"),
        _ => error,
    }
}

pub fn head_of(place: Place, record: &[u8]) -> [u8; HEAD] {
    head_from(place, crc32fast::hash(record))
}

/// It covers the place too, so that a sound record in the wrong file is noticed.
fn head_from(place: Place, checksum: u32) -> [u8; HEAD] {
    let covered = [place.file, place.offset, place.size, checksum].map(u32::to_le_bytes);
    let words = [place.size, checksum, crc32fast::hash(covered.as_flattened()), u32::MAX];
    words.map(u32::to_le_bytes).as_flattened().try_into().expect("four words")
}

/// Returns where the records end.
fn replay_file(
    path: &Path,
    file: u32,
    is_last: bool,
    replay: &mut impl FnMut(Place, &[u8]) -> io::Result<()>,
) -> io::Result<Place> {
    let bytes = fs::read(path).map_err(missing)?;
    if bytes.len() != FILE_SIZE {
        return Err(damaged("a file of the log is cut short"));
    }
    let offset = replay_records(&bytes, file, replay)?;
    if !is_blank(&bytes[offset..]) {
        if !is_last {
            return Err(damaged("a log entry is blank"));
        }
        // The rest of an unfinished write must not come to lie behind a new record.
        File::options().write(true).open(path)?.write_all_at(&vec![0; FILE_SIZE - offset], offset as u64)?;
    }
    Ok(Place { file, offset: offset as u32, size: 0 })
}

/// Returns where they end.
pub fn replay_records(
    bytes: &[u8],
    file: u32,
    replay: &mut impl FnMut(Place, &[u8]) -> io::Result<()>,
) -> io::Result<usize> {
    let mut offset = 0;
    while let Some(head) = bytes[offset..].first_chunk::<HEAD>().filter(|head| !is_blank(*head)) {
        let word = |index: usize| u32::from_le_bytes(head.as_chunks().0[index]);
        let (place, start) = (Place { file, offset: offset as u32, size: word(0) }, offset + HEAD);
        let record = bytes[start..].get(..place.size as usize).filter(|_| *head == head_from(place, word(1)));
        let record = record.ok_or_else(|| damaged("a log entry's head fails its checksum"))?;
        if crc32fast::hash(record) != word(1) {
            let mut sectors = bytes[..start + record.len()].chunks(SECTOR).skip(start.div_ceil(SECTOR));
            if sectors.any(is_blank) {
                break;
            }
            return Err(damaged("a log entry fails its checksum"));
        }
        replay(place, record)?;
        offset = bytes.len().min(start + record.len().next_multiple_of(HEAD));
    }
    Ok(offset)
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(SECTOR).all(|part| *part == [0; SECTOR][..part.len()])
}

struct Writer {
    directory: PathBuf,
    disk: Disk,
    files: Files,
    file: File,
}

impl Writer {
    fn begin_file(directory: &Path, disk: &Disk, files: Files) -> io::Result<Self> {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path_of(directory, files.last))?;
        file.set_len(FILE_SIZE as u64)?;
        file.sync_all()?;
        File::open(directory)?.sync_all()?;
        disk.write(|tables| put_meta(tables, "journal", &files))?;
        Ok(Self { directory: directory.into(), disk: disk.clone(), files, file })
    }

    /// After a failure nothing more is written, since a later record must not land where an earlier did not.
    fn run(&mut self, queue: &mpsc::Receiver<Job>) {
        let mut result = Ok(());
        while let Ok(first) = queue.recv() {
            let mut waiting = Vec::new();
            for job in [first].into_iter().chain(queue.try_iter().take(4096)) {
                match job {
                    Job::Write(place, bytes) => result = result.and_then(|()| self.write(place, &bytes)),
                    Job::ForgetBefore(file) => result = result.and_then(|()| self.forget_before(file)),
                    Job::Sync(done) => waiting.push(done),
                }
            }
            if !waiting.is_empty() {
                result = result.and_then(|()| self.file.sync_data());
            }
            for done in waiting {
                done(
                    result.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string())),
                );
            }
        }
    }

    fn write(&mut self, place: Place, bytes: &[u8]) -> io::Result<()> {
        if place.file != self.files.last {
            self.file.sync_data()?;
            *self = Self::begin_file(&self.directory, &self.disk, Files { last: place.file, ..self.files })?;
        }
        self.file.write_all_at(bytes, place.offset.into())
    }

    fn forget_before(&mut self, first: u32) -> io::Result<()> {
        if first > self.files.first {
            self.files.first = first;
            self.disk.write(|tables| put_meta(tables, "journal", &self.files))?;
            self.remove_strays()?;
        }
        Ok(())
    }

    fn remove_strays(&self) -> io::Result<()> {
        let ours = path_of(&self.directory, self.files.first)..=path_of(&self.directory, self.files.last);
        for file in fs::read_dir(&self.directory)? {
            let path = file?.path();
            if is_journal_file(&path) && !ours.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
