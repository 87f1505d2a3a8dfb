/* hwloc defines these in its headers, so its library has no symbol for Rust to call. */
#include <hwloc.h>
#include <limits.h>

int bench_hwloc_distrib(hwloc_topology_t topology, hwloc_cpuset_t *sets, unsigned count)
{
    hwloc_obj_t root = hwloc_get_root_obj(topology);
    return hwloc_distrib(topology, &root, 1, sets, count, INT_MAX, 0);
}
