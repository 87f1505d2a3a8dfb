//! Reading users' text files, whatever their encoding and line endings.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use pinfold_placement::ByteSize;

/// Reads a text file, which may be a pipe, as pinfold reads every file that it is given.
///
/// The file is UTF-8, or UTF-16 with a byte-order mark. Line endings become `\n`. Invalid bytes
/// become U+FFFD, so a comment in another encoding is no error.
///
/// # Errors
/// If the file cannot be read, or is larger than `limit`.
pub fn read_text(path: impl AsRef<Path>, limit: ByteSize) -> io::Result<String> {
    Ok(decode(&read_bytes(path.as_ref(), limit.0)?).into_owned())
}

pub(super) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        text
    }
}

pub(super) fn read_bytes(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    // Refuse a large file without reading it. A pipe has length 0, so the read is limited too.
    let len = file.metadata()?.len();
    if len > limit {
        return Err(too_large("the file", limit));
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len as usize)?;
    fill(bytes, file, "the file", limit)
}

#[cfg(feature = "archives")]
pub(super) fn read_at_most(source: impl Read, what: &str, limit: u64) -> io::Result<Vec<u8>> {
    fill(Vec::new(), source, what, limit)
}

fn fill(mut bytes: Vec<u8>, source: impl Read, what: &str, limit: u64) -> io::Result<Vec<u8>> {
    source
        .take(limit.saturating_add(1))
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(too_large(what, limit));
    }
    Ok(bytes)
}

pub(super) fn too_large(what: &str, limit: u64) -> io::Error {
    let message = format!("{what} is past the limit of {}", ByteSize(limit));
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

#[test]
fn damaged_text_shows_where_it_is_damaged() {
    assert_eq!(decode(b"\xef\xbb\xbfa\xff\r\n"), "a\u{fffd}\n");
    assert_eq!(
        decode(b"\xff\xfe\x3d\xd8\x00\xdea\0b"),
        "\u{1f600}a\u{fffd}"
    );
    assert_eq!(decode(b"\xfe\xff\xd8\x3d\0a"), "\u{fffd}a");
}
