//! The compressions that hwloc writes or reads: gzip, bzip2 and xz.

use std::io::{self, BufReader, Read};

use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;

/// Twice what `xz -9` needs for its dictionary.
const XZ_MEMORY_KIB: u32 = 128 << 10;

/// The content of a file, decompressed as it is read. The caller must limit how much it reads.
pub(super) fn open(bytes: &[u8]) -> Box<dyn Read + '_> {
    decompress(bytes).unwrap_or_else(|| Box::new(bytes))
}

/// As [`open`], but `None` if the file is not compressed.
pub(super) fn decompress(bytes: &[u8]) -> Option<Box<dyn Read + '_>> {
    let decoder: Box<dyn Read> = match bytes {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(bytes)),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Box::new(MultiBzDecoder::new(bytes)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(XzReader::new_mem_limit(bytes, true, XZ_MEMORY_KIB))
        }
        _ => return None,
    };
    Some(Box::new(BufReader::with_capacity(64 << 10, decoder)))
}

/// Adds context to a decoder's error, which seldom says that the file is at fault.
pub(super) fn damaged(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::FileTooLarge {
        return error;
    }
    let cause = error.to_string();
    io::Error::other(format!(
        "it is damaged or cut short: {}",
        cause.escape_debug()
    ))
}
