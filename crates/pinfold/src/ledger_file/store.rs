//! The files of a ledger: locking, reading and replacing them.
//!
//! Beside `NAME` lie `NAME.lock`, which guards it, and a `NAME.SLOT.lock` for each holder.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use pinfold_placement::ByteSize;
use serde::Deserialize;

use super::contents::{Contents, VERSION};
use super::holder::Token;
use super::{LedgerFile, LedgerFileError, Result};

const MAX_FILE: ByteSize = ByteSize::mib(256);

/// A ledger that is locked until this is dropped, with only live jobs in it.
pub(super) struct Store {
    files: Files,
    lock: File,
    pub(super) contents: Contents,
}

impl Store {
    pub(super) fn open(ledger: &LedgerFile) -> Result<Self> {
        let files = Files::find(ledger)?;
        let lock = files.lock()?;
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_default()
            .trim()
            .to_owned();
        let contents = match files.read()? {
            Some(contents) if contents.boot == boot => contents,
            // Containers of one machine differ in name too, so the boot is asked first.
            Some(Contents {
                host: other, jobs, ..
            }) if other != host && !jobs.is_empty() => {
                return Err(LedgerFileError::OtherHost {
                    path: files.path,
                    host: other,
                });
            }
            _ => Contents::new(host, boot),
        };
        let mut store = Self {
            files,
            lock,
            contents,
        };
        store.reclaim()?;
        Ok(store)
    }

    fn reclaim(&mut self) -> Result<()> {
        let is_locked = |slot| self.files.is_locked(slot);
        let slots = self.slots();
        let dead = self
            .contents
            .jobs
            .iter()
            .filter(|job| !job.holder.is_alive(is_locked));
        let dead: Vec<String> = dead.map(|job| job.name.clone()).collect();
        self.contents
            .waiting
            .retain(|waiter| is_locked(waiter.slot));
        dead.iter().for_each(|name| _ = self.contents.remove(name));
        let freed = &slots - &self.slots();
        if !dead.is_empty() || !freed.is_empty() {
            self.save()?;
            self.revoke(freed);
        }
        Ok(())
    }

    fn slots(&self) -> BTreeSet<u32> {
        let held = self
            .contents
            .jobs
            .iter()
            .filter_map(|job| job.holder.slot());
        held.chain(self.contents.waiting.iter().map(|waiter| waiter.slot))
            .collect()
    }

    pub(super) fn save(&self) -> Result<()> {
        let draft = self.files.beside("new");
        let replace = || -> io::Result<()> {
            let text = serde_json::to_vec(&self.contents)?;
            self.files.create_anew(&draft)?.write_all(&text)?;
            fs::rename(&draft, &self.files.path)
        };
        replace().map_err(|error| LedgerFileError::io(&self.files.path, error))
    }

    /// Locks the file of a slot that no job has.
    pub(super) fn issue_token(&self) -> Result<Token> {
        let used = self.slots();
        let slot = (0..).find(|slot| !used.contains(slot)).unwrap_or_default();
        let path = self.files.slot(slot);
        let file = self.files.create_anew(&path);
        file.and_then(|file| Token::new(slot, file, self.files.directory()))
            .map_err(|error| LedgerFileError::io(&path, error))
    }

    /// Whether the token still stands for a job or a place in the queue.
    pub(super) fn honours(&self, token: &Token) -> bool {
        token.is_valid() && self.slots().contains(&token.slot())
    }

    /// Ends what the token stands for, even if processes that inherited it live on.
    pub(super) fn give_up(&mut self, token: &Token) -> Result<()> {
        self.revoke(token.is_valid().then(|| token.slot()));
        self.reclaim()
    }

    /// A file that stays is harmless: it is replaced when its slot is next issued.
    pub(super) fn revoke(&self, slots: impl IntoIterator<Item = u32>) {
        slots
            .into_iter()
            .for_each(|slot| _ = fs::remove_file(self.files.slot(slot)));
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread has forked has yet to exec.
        let _ = self.lock.unlock();
    }
}

struct Files {
    /// Absolute, and no link: all who reach one ledger must take one lock.
    path: PathBuf,
    /// Lets all who can read the directory read our files, whatever the umask.
    mode: u32,
}

impl Files {
    fn find(ledger: &LedgerFile) -> Result<Self> {
        let path = fs::canonicalize(&ledger.path).or_else(|_| path::absolute(&ledger.path));
        let mut files = Self {
            path: path.map_err(|error| LedgerFileError::io(&ledger.path, error))?,
            mode: 0,
        };
        if let Some(directory) = ledger.path.parent().filter(|_| ledger.private) {
            make_private(directory)?;
        }
        let directory = files.directory();
        let found = fs::create_dir_all(directory).and_then(|()| fs::metadata(directory));
        files.mode = 0o600
            | found
                .map_err(|error| LedgerFileError::io(directory, error))?
                .mode()
                & 0o044;
        Ok(files)
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn beside(&self, extension: &str) -> PathBuf {
        self.path.with_added_extension(extension)
    }

    fn slot(&self, slot: u32) -> PathBuf {
        self.beside(&format!("{slot}.lock"))
    }

    fn create(&self, path: &Path) -> io::Result<File> {
        let file = File::create_new(path)?;
        file.set_permissions(Permissions::from_mode(self.mode))?;
        Ok(file)
    }

    /// Never writes through a link that another user has left.
    fn create_anew(&self, path: &Path) -> io::Result<File> {
        let _ = fs::remove_file(path);
        self.create(path)
    }

    fn lock(&self) -> Result<File> {
        let path = self.beside("lock");
        let file = match self.create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => File::open(&path),
            created => created,
        };
        file.and_then(|file| file.lock().map(|()| file))
            .map_err(|error| LedgerFileError::io(&path, error))
    }

    fn is_locked(&self, slot: u32) -> bool {
        is_locked(&self.slot(slot))
    }

    /// `None` for a ledger that has not been used yet.
    fn read(&self) -> Result<Option<Contents>> {
        #[derive(Deserialize)]
        struct Head {
            version: u64,
        }

        let damaged = |problem: &dyn ToString| LedgerFileError::Damaged {
            path: self.path.clone(),
            problem: problem.to_string(),
        };
        let mut text = Vec::new();
        match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(file) if !file.is_file() => Err(io::Error::other("it is not a regular file")),
            Ok(file) if file.len() > MAX_FILE.0 => {
                return Err(damaged(&format!("it is past the limit of {MAX_FILE}")));
            }
            _ => File::open(&self.path).and_then(|mut file| file.read_to_end(&mut text)),
        }
        .map_err(|error| LedgerFileError::io(&self.path, error))?;
        // `mktemp` leaves an empty file, and so can a power cut.
        if text.is_empty() && !self.has_live_slots() {
            return Ok(None);
        }
        match serde_json::from_slice(&text).map_err(|error| damaged(&error))? {
            Head { version: VERSION } => {}
            Head { version: 0 } => return Err(damaged(&"there is no format version 0")),
            Head { version } => {
                return Err(LedgerFileError::Newer {
                    path: self.path.clone(),
                    version,
                });
            }
        }
        let contents: Contents = serde_json::from_slice(&text).map_err(|error| damaged(&error))?;
        contents.validate().map_err(|error| damaged(&error))?;
        Ok(Some(contents))
    }

    fn has_live_slots(&self) -> bool {
        let is_slot = |path: &PathBuf| {
            path.with_extension("").with_extension("") == self.path && *path != self.beside("lock")
        };
        let entries = fs::read_dir(self.directory())
            .into_iter()
            .flatten()
            .flatten();
        entries
            .map(|entry| entry.path())
            .filter(is_slot)
            .any(|path| is_locked(&path))
    }
}

/// What cannot be told counts as locked.
fn is_locked(path: &Path) -> bool {
    File::open(path).map_or_else(
        |error| error.kind() != ErrorKind::NotFound,
        |file| file.try_lock_shared().is_err(),
    )
}

/// Anyone can make a directory in /tmp first, and so choose what we would read and write.
fn make_private(directory: &Path) -> Result<()> {
    let found = match DirBuilder::new().mode(0o700).create(directory) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => fs::symlink_metadata(directory),
    };
    let found = found.map_err(|error| LedgerFileError::io(directory, error))?;
    let ours = found.is_dir()
        && found.uid() == rustix::process::geteuid().as_raw()
        && found.mode() & 0o077 == 0;
    ours.then_some(())
        .ok_or_else(|| LedgerFileError::NotPrivate(directory.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_private_directory_is_made_closed_and_refused_if_open_or_a_link() {
        let base = tempfile::tempdir().unwrap();
        let (own, link) = (base.path().join("own"), base.path().join("link"));
        make_private(&own).unwrap();
        make_private(&own).unwrap();
        assert_eq!(fs::metadata(&own).unwrap().mode() & 0o777, 0o700);

        std::os::unix::fs::symlink(&own, &link).unwrap();
        assert!(matches!(
            make_private(&link),
            Err(LedgerFileError::NotPrivate(_))
        ));
        fs::set_permissions(&own, Permissions::from_mode(0o777)).unwrap();
        assert!(matches!(
            make_private(&own),
            Err(LedgerFileError::NotPrivate(_))
        ));
    }
}
