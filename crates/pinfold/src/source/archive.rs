//! Tar archives of a machine's `sys/` and `proc/`. They are unpacked in memory, never on disk.

use std::io::{self, Read};

use flate2::Compression;
use flate2::write::GzEncoder;
use pinfold_topo_model::limits;
use pinfold_topo_model::sysfs::{Entry, Snapshot};
use tar::{Archive, Builder, EntryType, Header};

use super::compressed;
use super::text::{decode, read_at_most, too_large};

/// The directory that wraps a capture, so that unpacking one by hand makes no mess.
const ROOT: &str = "machine";
const BLOCK: u64 = 512;
const MAX_BYTES: u64 = limits::ARCHIVE_BYTES as u64;
const MAX_FILE_BYTES: u64 = limits::SYSFS_FILE_BYTES as u64;

pub(super) fn is_archive(bytes: &[u8]) -> bool {
    let mut header = [0; 262];
    compressed::open(bytes).read_exact(&mut header).is_ok() && header.ends_with(b"ustar")
}

fn open(bytes: &[u8]) -> Archive<io::Take<Box<dyn Read + '_>>> {
    Archive::new(compressed::open(bytes).take(MAX_BYTES + 1))
}

/// Reads through an archive without keeping any of it, so that a decompression bomb or a damaged
/// archive is refused before it takes memory.
fn validate(bytes: &[u8]) -> io::Result<()> {
    let past_limit = || too_large("the unpacked archive", MAX_BYTES);
    let mut archive = open(bytes);
    let (mut total, mut end) = (0u64, 0);
    // Raw entries include the long-name records. Without `raw`, the tar crate would read such a
    // record whole before its size could be checked.
    let walk = archive.entries()?.raw(true).try_for_each(|entry| {
        let entry = entry?;
        let sparse = entry.header().entry_type().is_gnu_sparse();
        let size = if sparse {
            entry.header().size()?
        } else {
            entry.size()
        };
        total = total.saturating_add(size);
        if total > MAX_BYTES {
            return Err(past_limit());
        }
        if size > MAX_FILE_BYTES {
            let name = decode(&entry.path_bytes()).escape_debug().to_string();
            return Err(too_large(&name, MAX_FILE_BYTES));
        }
        end = entry.raw_file_position().saturating_add(entry.size());
        Ok(())
    });
    // The compression's checksum comes after the last entry.
    let mut rest = archive.into_inner();
    let walk = walk.and_then(|()| io::copy(&mut rest, &mut io::sink()));
    if rest.limit() == 0 {
        return Err(past_limit());
    }
    walk.map_err(compressed::damaged)?;
    // An archive that was cut between two entries lacks only the final block of zeros.
    let length = MAX_BYTES + 1 - rest.limit();
    if length < end.saturating_add(BLOCK) {
        return Err(io::Error::other("the archive is cut short"));
    }
    Ok(())
}

pub(super) fn unpack(bytes: &[u8]) -> io::Result<Snapshot> {
    validate(bytes)?;
    let mut snapshot = Snapshot::default();
    for entry in open(bytes).entries()? {
        let mut entry = entry?;
        let path = decode(&entry.path_bytes()).into_owned();
        let target = decode(&entry.link_name_bytes().unwrap_or_default()).into_owned();
        let kept = match entry.header().entry_type() {
            EntryType::Directory => Entry::Directory,
            EntryType::Symlink => Entry::Link(target),
            EntryType::Link => Entry::Link(relative(&target, &path)),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Entry::File(
                decode(&read_at_most(&mut entry, "a file in it", MAX_FILE_BYTES)?).into_owned(),
            ),
            _ => continue,
        };
        snapshot.insert(&path, kept);
    }
    Ok(snapshot)
}

/// Converts a hard link's target, which is relative to the archive's root, to a path relative to
/// the link.
fn relative(target: &str, link: &str) -> String {
    let [target, link] = [target, link]
        .map(|path| Vec::from_iter(path.split('/').filter(|part| !["", "."].contains(part))));
    let directory = &link[..link.len().saturating_sub(1)];
    let common = directory
        .iter()
        .zip(&target)
        .take_while(|(ours, theirs)| ours == theirs)
        .count();
    "../".repeat(directory.len() - common) + &target[common..].join("/")
}

/// Every owner and time is zero, so an archive says nothing of who made it or when.
pub(super) fn pack(snapshot: &Snapshot) -> io::Result<Vec<u8>> {
    let mut archive = Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, entry) in snapshot.entries() {
        let (kind, mode, text) = match entry {
            Entry::File(text) => (EntryType::Regular, 0o644, text.as_str()),
            Entry::Link(_) => (EntryType::Symlink, 0o777, ""),
            Entry::Directory => (EntryType::Directory, 0o755, ""),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(text.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        let path = format!("{ROOT}/{path}");
        match entry {
            Entry::Link(target) => archive.append_link(&mut header, path, target)?,
            _ => archive.append_data(&mut header, path, text.as_bytes())?,
        }
    }
    archive.into_inner()?.finish()
}
