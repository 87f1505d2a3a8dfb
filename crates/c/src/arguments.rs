//! Reading a caller's arguments and filling its buffers. All `unsafe` here relies on the contract
//! in the crate's `# Safety` section.

use std::ffi::{CStr, OsStr, c_char, c_ulong};
use std::os::unix::ffi::OsStrExt;

use pinfold::machine::{Id, IdSet};

use crate::error::{Result, pinfold_error, pinfold_status, status};

pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| pinfold_error::invalid(format!("`{name}` is NULL")))
}

/// A string in any encoding, as a file's name is.
pub(crate) unsafe fn os_str<'a>(string: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: it is not null, so it ends in NUL.
    (!string.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(string) }.to_bytes()))
}

pub(crate) unsafe fn utf8<'a>(string: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: it is null or ends in NUL.
    let bytes = required(unsafe { os_str(string) }, name)?.as_bytes();
    str::from_utf8(bytes).map_err(|error| {
        let offset = error.valid_up_to();
        pinfold_error::invalid(format!("`{name}` is not UTF-8 at byte {offset}"))
    })
}

/// Fills an out-parameter, unless it is null.
pub(crate) unsafe fn store<T>(out: *mut T, value: impl FnOnce() -> T) {
    if !out.is_null() {
        // SAFETY: it is not null, so it is writable.
        unsafe { out.write(value()) };
    }
}

/// Runs an entry point that writes a NUL-terminated text to the caller's buffer.
pub(crate) unsafe fn write_text<T: AsRef<[u8]>>(
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
    text: impl FnOnce() -> Result<T>,
) -> pinfold_status {
    // SAFETY: `buffer` is null or has `size` bytes, and the out-parameters are null or writable.
    unsafe {
        store(needed, || 0);
        status(error, || {
            let bytes = [text()?.as_ref(), b"\0"].concat();
            copy(&bytes, buffer.cast(), size, needed)
        })
    }
}

/// Runs an entry point that writes a bit mask to the caller's buffer, and zeroes the rest of it.
pub(crate) unsafe fn write_mask<I: Id>(
    mask: *mut c_ulong,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
    set: impl FnOnce() -> Result<IdSet<I>>,
) -> pinfold_status {
    let buffer = mask.cast::<u8>();
    // SAFETY: as in `write_text`. Once `copy` has succeeded, `bytes` is no longer than the buffer.
    unsafe {
        store(needed, || 0);
        status(error, || {
            let bytes = kernel_mask(&set()?);
            copy(&bytes, buffer, size, needed)?;
            buffer.add(bytes.len()).write_bytes(0, size - bytes.len());
            Ok(())
        })
    }
}

unsafe fn copy(bytes: &[u8], buffer: *mut u8, size: usize, needed: *mut usize) -> Result<()> {
    let length = bytes.len();
    // SAFETY: it is null or writable.
    unsafe { store(needed, || length) };
    let problem = if buffer.is_null() {
        "is NULL".to_owned()
    } else if size < length {
        format!("has {size}")
    } else {
        // SAFETY: the buffer has room, and cannot overlap `bytes`, which this library allocated.
        unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), length) };
        return Ok(());
    };
    let message = format!("the answer takes {length} bytes, and the buffer {problem}");
    Err(pinfold_error::invalid(message))
}

/// The set as a kernel bit mask, in the fewest words that hold it, and at least one.
fn kernel_mask<I: Id>(set: &IdSet<I>) -> Vec<u8> {
    let word_of = |id: I| (id.get() / c_ulong::BITS) as usize;
    let mut words: Vec<c_ulong> = vec![0; set.last().map_or(0, word_of) + 1];
    for id in set.iter() {
        words[word_of(id)] |= 1 << (id.get() % c_ulong::BITS);
    }
    words.into_iter().flat_map(c_ulong::to_ne_bytes).collect()
}
