//! The pool and its peers, each called through a pointer so that none is inlined.
//!
//! The peers are loaded at run time. Linked in, mimalloc or jemalloc would replace glibc's `malloc`.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::ptr::{self, NonNull};

use anyhow::{Context, Result};
use libloading::Library;
use pinfold_arena::{GlobalPool, Pool};

/// An allocator's functions.
#[derive(Clone, Copy)]
pub(crate) enum Malloc {
    /// Those of a [`GlobalAlloc`].
    Rust {
        alloc: unsafe fn(Layout) -> *mut u8,
        dealloc: unsafe fn(*mut u8, Layout),
        realloc: unsafe fn(*mut u8, Layout, usize) -> *mut u8,
    },
    C {
        malloc: unsafe extern "C" fn(usize) -> *mut u8,
        free: unsafe extern "C" fn(*mut u8),
        realloc: unsafe extern "C" fn(*mut u8, usize) -> *mut u8,
    },
    Memkind {
        kind: *mut c_void,
        malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut u8,
        free: unsafe extern "C" fn(*mut c_void, *mut u8),
        realloc: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut u8,
    },
    OnNode {
        node: c_int,
        malloc: unsafe extern "C" fn(usize, c_int) -> *mut u8,
        free: unsafe extern "C" fn(*mut u8, usize),
        realloc: unsafe extern "C" fn(*mut u8, usize, usize) -> *mut u8,
    },
}

// SAFETY: any thread may use a kind of memkind's, and the rest is functions and numbers.
unsafe impl Sync for Malloc {}

static POOLS: [GlobalPool; 3] = [const { GlobalPool::new() }; 3];

impl Malloc {
    /// The pool as a global allocator, in the static with this index.
    pub(crate) fn pool<const INDEX: usize>(pool: Pool) -> Result<Self> {
        POOLS[INDEX].set(pool)?;
        Ok(black_box(Self::Rust {
            // SAFETY: whoever calls one of these functions promises what the method asks.
            alloc: |layout| unsafe { POOLS[INDEX].alloc(layout) },
            // SAFETY: as above.
            dealloc: |block, layout| unsafe { POOLS[INDEX].dealloc(block, layout) },
            // SAFETY: as above.
            realloc: |block, layout, size| unsafe { POOLS[INDEX].realloc(block, layout, size) },
        }))
    }

    pub(crate) fn glibc() -> Self {
        unsafe extern "C" {
            fn malloc(size: usize) -> *mut u8;
            fn free(block: *mut u8);
            fn realloc(block: *mut u8, size: usize) -> *mut u8;
        }
        black_box(Self::C {
            malloc,
            free,
            realloc,
        })
    }

    pub(crate) fn mimalloc() -> Result<Self> {
        Self::of_c(load("libmimalloc.so", "libmimalloc-dev")?, "mi_")
    }

    pub(crate) fn jemalloc() -> Result<Self> {
        Self::of_c(load("libjemalloc.so", "libjemalloc-dev")?, "")
    }

    fn of_c(library: &'static Library, prefix: &str) -> Result<Self> {
        // SAFETY: the fields have the types of C's functions.
        unsafe {
            Ok(Self::C {
                malloc: symbol(library, &format!("{prefix}malloc"))?,
                free: symbol(library, &format!("{prefix}free"))?,
                realloc: symbol(library, &format!("{prefix}realloc"))?,
            })
        }
    }

    /// memkind's `MEMKIND_REGULAR`, which binds its memory to the nodes that have CPUs.
    pub(crate) fn memkind() -> Result<Self> {
        let library = load("libmemkind.so", "libmemkind-dev")?;
        // SAFETY: the types are those of memkind.h, where a kind is a global pointer.
        unsafe {
            Ok(Self::Memkind {
                kind: *symbol::<*const *mut c_void>(library, "MEMKIND_REGULAR")?,
                malloc: symbol(library, "memkind_malloc")?,
                free: symbol(library, "memkind_free")?,
                realloc: symbol(library, "memkind_realloc")?,
            })
        }
    }

    /// libnuma's `numa_alloc_onnode`.
    pub(crate) fn on_node(node: c_int) -> Result<Self> {
        let library = load("libnuma.so", "libnuma-dev")?;
        // SAFETY: the types are those of numa.h.
        unsafe {
            Ok(Self::OnNode {
                node,
                malloc: symbol(library, "numa_alloc_onnode")?,
                free: symbol(library, "numa_free")?,
                realloc: symbol(library, "numa_realloc")?,
            })
        }
    }

    /// Makes this the thread's global allocator while `work` runs.
    ///
    /// # Safety
    /// `work` must free all that it allocates and nothing else, and need no alignment above 8.
    pub(crate) unsafe fn serve(&self, work: impl FnOnce()) {
        CHOSEN.set(self);
        work();
        CHOSEN.set(ptr::null());
    }
}

// SAFETY: each set of functions is one allocator's, and no benchmark needs more than C's alignment.
unsafe impl GlobalAlloc for Malloc {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        unsafe {
            match *self {
                Self::Rust { alloc, .. } => alloc(layout),
                Self::C { malloc, .. } => malloc(layout.size()),
                Self::Memkind { kind, malloc, .. } => malloc(kind, layout.size()),
                Self::OnNode { node, malloc, .. } => malloc(layout.size(), node),
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe {
            match *self {
                Self::Rust { dealloc, .. } => dealloc(block, layout),
                Self::C { free, .. } => free(block),
                Self::Memkind { kind, free, .. } => free(kind, block),
                Self::OnNode { free, .. } => free(block, layout.size()),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as the caller promises.
        unsafe {
            match *self {
                Self::Rust { realloc, .. } => realloc(block, layout, size),
                Self::C { realloc, .. } => realloc(block, size),
                Self::Memkind { kind, realloc, .. } => realloc(kind, block, size),
                Self::OnNode { realloc, .. } => realloc(block, layout.size(), size),
            }
        }
    }
}

thread_local! {
    /// Null, or what [`Malloc::serve`] has borrowed.
    static CHOSEN: Cell<*const Malloc> = const { Cell::new(ptr::null()) };
}

/// Passes each call on to the thread's chosen allocator, or else to the system's.
struct Switch;

#[global_allocator]
static SWITCH: Switch = Switch;

// SAFETY: whoever chooses an allocator promises that its blocks go back to it.
unsafe impl GlobalAlloc for Switch {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises, and the choice is still borrowed.
        unsafe {
            match CHOSEN.get().as_ref() {
                Some(chosen) => chosen.alloc(layout),
                None => System.alloc(layout),
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            match CHOSEN.get().as_ref() {
                Some(chosen) => chosen.dealloc(block, layout),
                None => System.dealloc(block, layout),
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            match CHOSEN.get().as_ref() {
                Some(chosen) => chosen.realloc(block, layout, size),
                None => System.realloc(block, layout, size),
            }
        }
    }
}

/// A live block whose first byte has been written.
pub(crate) struct Block<'a> {
    start: NonNull<u8>,
    size: usize,
    from: &'a Malloc,
}

// SAFETY: each of the allocators frees on any thread.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    #[inline]
    pub(crate) fn new(from: &'a Malloc, size: usize) -> Self {
        // SAFETY: no benchmark asks for an empty block.
        let start = NonNull::new(unsafe { from.alloc(layout(size)) }).expect("out of memory");
        // SAFETY: as above.
        unsafe { start.write_volatile(1) };
        Self { start, size, from }
    }
}

impl Drop for Block<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it came from this allocator with this size.
        unsafe { self.from.dealloc(self.start.as_ptr(), layout(self.size)) };
    }
}

/// What C's `malloc` gives.
#[inline]
fn layout(size: usize) -> Layout {
    // SAFETY: no benchmark's size comes near `isize::MAX`.
    unsafe { Layout::from_size_align_unchecked(size, 16) }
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
