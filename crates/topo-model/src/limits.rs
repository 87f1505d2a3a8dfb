//! Limits on the size of input. Anything past a limit is refused before it costs time or memory.
//!
//! The limits on CPU and node ids are [`Id::LIMIT`](crate::Id::LIMIT).

/// The bytes in an XML, JSON or synthetic description.
pub const DESCRIPTION_BYTES: usize = 64 << 20;
/// The bytes in one file of `sys/` or `proc/`.
pub const SYSFS_FILE_BYTES: usize = 16 << 20;
/// The bytes that an archive unpacks to, its headers included.
pub const ARCHIVE_BYTES: usize = 256 << 20;
/// The levels of a synthetic machine, and the nesting of XML elements.
pub const DEPTH: usize = 128;
/// The devices of a machine.
pub const DEVICES: usize = 16_384;
/// The devices and partitions of a machine that have links.
pub const LINKED_DEVICES: usize = 512;
/// The core kinds of a machine.
pub const CPU_KINDS: usize = 1_024;
