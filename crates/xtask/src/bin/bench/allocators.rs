//! The allocators that the pool is compared with.
//!
//! They are loaded at run time. Linked in, mimalloc or jemalloc would replace glibc's `malloc` in
//! every benchmark.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use anyhow::{Context, Result};
use libloading::Library;
use pinfold::Pool;
use pinfold::allocator_api2::alloc::Allocator;

/// What a benchmark needs of an allocator.
pub(crate) trait Malloc: Sync {
    /// Null if there is no memory.
    fn malloc(&self, size: usize) -> *mut u8;

    /// # Safety
    /// `block` must have come from `malloc(size)`, and not have been freed.
    unsafe fn free(&self, block: NonNull<u8>, size: usize);
}

/// A live block whose first byte has been written.
pub(crate) struct Block<'a, M: Malloc> {
    start: NonNull<u8>,
    size: usize,
    from: &'a M,
}

// SAFETY: each of the allocators frees on any thread.
unsafe impl<M: Malloc> Send for Block<'_, M> {}

impl<'a, M: Malloc> Block<'a, M> {
    #[inline]
    pub(crate) fn new(from: &'a M, size: usize) -> Self {
        let start = NonNull::new(from.malloc(size)).expect("out of memory");
        // SAFETY: no benchmark asks for an empty block.
        unsafe { start.write_volatile(1) };
        Self { start, size, from }
    }
}

impl<M: Malloc> Drop for Block<'_, M> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it came from this allocator with this size.
        unsafe { self.from.free(self.start, self.size) };
    }
}

/// What C's `malloc` gives.
#[inline]
fn layout(size: usize) -> Layout {
    // SAFETY: no benchmark's size comes near `isize::MAX`.
    unsafe { Layout::from_size_align_unchecked(size, 16) }
}

impl Malloc for Pool {
    #[inline]
    fn malloc(&self, size: usize) -> *mut u8 {
        self.allocate(layout(size))
            .map_or(std::ptr::null_mut(), |block| block.as_ptr().cast())
    }

    #[inline]
    unsafe fn free(&self, block: NonNull<u8>, size: usize) {
        // SAFETY: as the caller promises.
        unsafe { self.deallocate(block, layout(size)) };
    }
}

impl Malloc for System {
    #[inline]
    fn malloc(&self, size: usize) -> *mut u8 {
        // SAFETY: no benchmark asks for an empty block.
        unsafe { self.alloc(layout(size)) }
    }

    #[inline]
    unsafe fn free(&self, block: NonNull<u8>, size: usize) {
        // SAFETY: as the caller promises.
        unsafe { self.dealloc(block.as_ptr(), layout(size)) };
    }
}

/// Loads a library for good, as threads may call its destructors at any time.
fn load(name: &str, package: &str) -> Result<&'static Library> {
    // SAFETY: these libraries' initialisers only set up their own state.
    let library = unsafe { Library::new(name) }
        .with_context(|| format!("cannot load {name} (Debian: {package})"))?;
    Ok(Box::leak(Box::new(library)))
}

/// # Safety
/// `T` must be the symbol's type.
unsafe fn symbol<T: Copy>(library: &'static Library, name: &str) -> Result<T> {
    // SAFETY: as the caller promises, and the library is never unloaded.
    Ok(*unsafe { library.get::<T>(name.as_bytes()) }?)
}

/// A library's own `malloc` and `free`.
pub(crate) struct Plain {
    malloc: unsafe extern "C" fn(usize) -> *mut u8,
    free: unsafe extern "C" fn(*mut u8),
}

impl Plain {
    pub(crate) fn mimalloc() -> Result<Self> {
        Self::of(load("libmimalloc.so", "libmimalloc-dev")?, "mi_")
    }

    pub(crate) fn jemalloc() -> Result<Self> {
        Self::of(load("libjemalloc.so", "libjemalloc-dev")?, "")
    }

    fn of(library: &'static Library, prefix: &str) -> Result<Self> {
        // SAFETY: the fields have the types of C's functions.
        unsafe {
            Ok(Self {
                malloc: symbol(library, &format!("{prefix}malloc"))?,
                free: symbol(library, &format!("{prefix}free"))?,
            })
        }
    }
}

impl Malloc for Plain {
    #[inline]
    fn malloc(&self, size: usize) -> *mut u8 {
        // SAFETY: any size is allowed.
        unsafe { (self.malloc)(size) }
    }

    #[inline]
    unsafe fn free(&self, block: NonNull<u8>, _: usize) {
        // SAFETY: as the caller promises.
        unsafe { (self.free)(block.as_ptr()) };
    }
}

/// memkind's `MEMKIND_REGULAR`, which binds its memory to the nodes that have CPUs.
pub(crate) struct Memkind {
    kind: *mut c_void,
    malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut u8,
    free: unsafe extern "C" fn(*mut c_void, *mut u8),
}

// SAFETY: a kind may be used by any thread.
unsafe impl Sync for Memkind {}

impl Memkind {
    pub(crate) fn regular() -> Result<Self> {
        let library = load("libmemkind.so", "libmemkind-dev")?;
        // SAFETY: the types are those of memkind.h, where a kind is a global pointer.
        unsafe {
            Ok(Self {
                kind: *symbol::<*const *mut c_void>(library, "MEMKIND_REGULAR")?,
                malloc: symbol(library, "memkind_malloc")?,
                free: symbol(library, "memkind_free")?,
            })
        }
    }
}

impl Malloc for Memkind {
    #[inline]
    fn malloc(&self, size: usize) -> *mut u8 {
        // SAFETY: the kind is the library's, and any size is allowed.
        unsafe { (self.malloc)(self.kind, size) }
    }

    #[inline]
    unsafe fn free(&self, block: NonNull<u8>, _: usize) {
        // SAFETY: as the caller promises.
        unsafe { (self.free)(self.kind, block.as_ptr()) };
    }
}

/// libnuma's `numa_alloc_onnode`.
pub(crate) struct OnNode {
    node: c_int,
    malloc: unsafe extern "C" fn(usize, c_int) -> *mut u8,
    free: unsafe extern "C" fn(*mut u8, usize),
}

impl OnNode {
    pub(crate) fn new(node: c_int) -> Result<Self> {
        let library = load("libnuma.so", "libnuma-dev")?;
        // SAFETY: the types are those of numa.h.
        unsafe {
            Ok(Self {
                node,
                malloc: symbol(library, "numa_alloc_onnode")?,
                free: symbol(library, "numa_free")?,
            })
        }
    }
}

impl Malloc for OnNode {
    fn malloc(&self, size: usize) -> *mut u8 {
        // SAFETY: any size and node are allowed.
        unsafe { (self.malloc)(size, self.node) }
    }

    unsafe fn free(&self, block: NonNull<u8>, size: usize) {
        // SAFETY: as the caller promises.
        unsafe { (self.free)(block.as_ptr(), size) };
    }
}
