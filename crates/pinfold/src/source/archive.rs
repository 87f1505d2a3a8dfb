//! Tar archives of a machine's `sys/` and `proc/`, which never touch the disk.

use std::io::{self, Read};

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use pinfold_topo_model::limits;
use pinfold_topo_model::sysfs::{Entry, Snapshot};
use tar::{Archive, Builder, EntryType, Header};

use super::too_large;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
/// The directory that wraps a capture, so that unpacking one by hand makes no mess.
const ROOT: &str = "machine";

pub(super) fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(GZIP_MAGIC) || bytes.get(257..262) == Some(b"ustar")
}

fn open(bytes: &[u8]) -> Archive<io::Take<Box<dyn Read + '_>>> {
    let tar: Box<dyn Read> = if bytes.starts_with(GZIP_MAGIC) {
        Box::new(io::BufReader::with_capacity(
            64 << 10,
            MultiGzDecoder::new(bytes),
        ))
    } else {
        Box::new(bytes)
    };
    Archive::new(tar.take(limits::ARCHIVE_BYTES as u64 + 1))
}

/// Goes through an archive without keeping any of it, to refuse a bomb or a damaged one cheaply.
fn survey(bytes: &[u8]) -> io::Result<()> {
    let past_limit = || too_large("the unpacked archive", limits::ARCHIVE_BYTES);
    let mut archive = open(bytes);
    let mut total = 0u64;
    // Raw entries include long names, which would otherwise be read whole before they are seen.
    let walk = archive.entries()?.raw(true).try_for_each(|entry| {
        let entry = entry?;
        let sparse = entry.header().entry_type().is_gnu_sparse();
        let size = if sparse {
            entry.header().size()?
        } else {
            entry.size()
        };
        total = total.saturating_add(size);
        if total > limits::ARCHIVE_BYTES as u64 {
            return Err(past_limit());
        }
        if size > limits::SYSFS_FILE_BYTES as u64 {
            let name = String::from_utf8_lossy(&entry.path_bytes())
                .escape_debug()
                .to_string();
            return Err(too_large(&name, limits::SYSFS_FILE_BYTES));
        }
        Ok(())
    });
    // gzip's checksum comes after the last entry.
    let mut rest = archive.into_inner();
    let walk = walk.and_then(|()| io::copy(&mut rest, &mut io::sink()));
    match walk {
        _ if rest.limit() == 0 => Err(past_limit()),
        Err(error) if error.kind() != io::ErrorKind::FileTooLarge => {
            let offset = limits::ARCHIVE_BYTES as u64 + 1 - rest.limit();
            let cause = error.to_string();
            let cause = cause.escape_debug();
            Err(io::Error::other(format!(
                "the archive is damaged at unpacked byte {offset}: {cause}"
            )))
        }
        walk => walk.map(drop),
    }
}

pub(super) fn unpack(bytes: &[u8]) -> io::Result<Snapshot> {
    survey(bytes)?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut snapshot = Snapshot::default();
    for entry in open(bytes).entries()? {
        let mut entry = entry?;
        let path = text(&entry.path_bytes());
        let target = text(&entry.link_name_bytes().unwrap_or_default());
        let kept = match entry.header().entry_type() {
            EntryType::Directory => Entry::Directory,
            EntryType::Symlink => Entry::Link(target),
            EntryType::Link => Entry::Link(relative(&target, &path)),
            EntryType::Regular => {
                let mut content = Vec::with_capacity(entry.size() as usize);
                entry.read_to_end(&mut content)?;
                // Binary files, such as a device's `config`, are never read.
                Entry::File(String::from_utf8(content).unwrap_or_default())
            }
            _ => continue,
        };
        snapshot.insert(&path, kept);
    }
    Ok(snapshot.into_machine_root())
}

/// A hard link's target, which starts at the top of the archive, as seen from the link.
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
