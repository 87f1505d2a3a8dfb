/* hwloc defines these in its headers, so its library has no symbol for Rust to call. */
#include <hwloc.h>
#include <stdlib.h>
#include <limits.h>

int bench_hwloc_distrib(hwloc_topology_t topology, hwloc_cpuset_t *sets, unsigned count)
{
    hwloc_obj_t root = hwloc_get_root_obj(topology);
    return hwloc_distrib(topology, &root, 1, sets, count, INT_MAX, 0);
}

int bench_hwloc_count(hwloc_topology_t topology, const char *name) {
  hwloc_obj_type_t type;
  return hwloc_type_sscanf(name, &type, NULL, 0) ? -1 : hwloc_get_nbobjs_by_type(topology, type);
}

/* Debian's build prefers libxml2, which is slower than hwloc's own parser. */
int bench_hwloc_set_xml(hwloc_topology_t topology, const char *path) {
  setenv("HWLOC_LIBXML", "0", 1);
  return hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED) ||
         hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE) ||
         hwloc_topology_set_xml(topology, path);
}

/* Only Linux's files are read: no CPUID, no devices and no memory attributes. */
int bench_hwloc_load_sysfs(hwloc_topology_t topology, const char *root) {
  setenv("HWLOC_FSROOT", root, 1);
  setenv("HWLOC_COMPONENTS", "linux,stop", 1);
  int failed = hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED |
                                                      HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS) ||
               hwloc_topology_load(topology);
  unsetenv("HWLOC_FSROOT");
  unsetenv("HWLOC_COMPONENTS");
  return failed;
}
