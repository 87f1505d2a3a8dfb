//! Thin bindings to as much of libhwloc as the benchmarks time.

#![expect(unsafe_code, reason = "calls a C library")]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;

use anyhow::{Result, ensure};

#[link(name = "hwloc")]
unsafe extern "C" {
    fn hwloc_topology_init(topology: *mut *mut c_void) -> c_int;
    fn hwloc_topology_set_synthetic(topology: *mut c_void, description: *const c_char) -> c_int;
    fn hwloc_topology_load(topology: *mut c_void) -> c_int;
    fn hwloc_topology_destroy(topology: *mut c_void);
    fn hwloc_bitmap_weight(bitmap: *const c_void) -> c_int;
    fn hwloc_bitmap_free(bitmap: *mut c_void);
}

// In hwloc.c.
#[link(name = "hwloc_inline", kind = "static")]
unsafe extern "C" {
    fn bench_hwloc_count(topology: *mut c_void, name: *const c_char) -> c_int;
    fn bench_hwloc_set_xml(topology: *mut c_void, path: *const c_char) -> c_int;
    fn bench_hwloc_load_sysfs(topology: *mut c_void, root: *const c_char) -> c_int;
    fn bench_hwloc_distrib(topology: *mut c_void, sets: *mut Bitmap, count: c_uint) -> c_int;
}

/// A loaded `hwloc_topology_t`.
pub(crate) struct Topology(*mut c_void);

impl Topology {
    pub(crate) fn synthetic(description: &str) -> Result<Self> {
        let description = CString::new(description)?;
        // SAFETY: `load` gives a live topology, and hwloc does not keep the string.
        Self::load(|raw| unsafe { hwloc_topology_set_synthetic(raw, description.as_ptr()) })
    }

    pub(crate) fn xml(file: &Path) -> Result<Self> {
        let file = CString::new(file.as_os_str().as_encoded_bytes())?;
        // SAFETY: `load` gives a live topology, and no other thread reads the environment.
        Self::load(|raw| unsafe { bench_hwloc_set_xml(raw, file.as_ptr()) })
    }

    /// The machine whose `sys/` is in `root`.
    pub(crate) fn sysfs(root: &Path) -> Result<Self> {
        let root = CString::new(root.as_os_str().as_encoded_bytes())?;
        let topology = Self::empty()?;
        // SAFETY: the topology is not yet loaded, and no other thread reads the environment.
        let status = unsafe { bench_hwloc_load_sysfs(topology.0, root.as_ptr()) };
        ensure!(status == 0, "hwloc cannot read the machine");
        Ok(topology)
    }

    /// How many objects of a type, such as `core`, there are.
    pub(crate) fn count(&self, name: &CStr) -> usize {
        // SAFETY: the topology is loaded, and hwloc does not keep the string.
        unsafe { bench_hwloc_count(self.0, name.as_ptr()) as usize }
    }

    fn empty() -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call only writes the pointer.
        let status = unsafe { hwloc_topology_init(&mut raw) };
        ensure!(status == 0, "hwloc does not start");
        Ok(Self(raw))
    }

    /// Loads from the source that `configure` sets, which returns 0 on success.
    fn load(configure: impl FnOnce(*mut c_void) -> c_int) -> Result<Self> {
        let topology = Self::empty()?;
        let raw = topology.0;
        ensure!(configure(raw) == 0, "hwloc refuses the source");
        // SAFETY: the topology is initialised and not yet loaded.
        let status = unsafe { hwloc_topology_load(raw) };
        ensure!(status == 0, "hwloc cannot load the source");
        Ok(topology)
    }

    /// `hwloc_distrib` over the whole machine.
    pub(crate) fn distribute(&self, tasks: u32) -> Vec<Bitmap> {
        let mut sets: Vec<_> = (0..tasks).map(|_| Bitmap(ptr::null_mut())).collect();
        // SAFETY: the topology is loaded, and there is a slot for each task.
        let status = unsafe { bench_hwloc_distrib(self.0, sets.as_mut_ptr(), tasks) };
        assert_eq!(status, 0, "hwloc_distrib failed");
        sets
    }
}

impl Drop for Topology {
    fn drop(&mut self) {
        // SAFETY: we own the topology, and nothing borrows from it.
        unsafe { hwloc_topology_destroy(self.0) }
    }
}

/// An owned `hwloc_bitmap_t`.
#[repr(transparent)]
pub(crate) struct Bitmap(*mut c_void);

impl Bitmap {
    pub(crate) fn weight(&self) -> usize {
        // SAFETY: every bitmap that leaves this module was allocated by hwloc.
        unsafe { hwloc_bitmap_weight(self.0) as usize }
    }
}

impl Drop for Bitmap {
    fn drop(&mut self) {
        // SAFETY: we own the bitmap, and hwloc accepts a null one.
        unsafe { hwloc_bitmap_free(self.0) }
    }
}
