//! Memory policies and page placement.

use std::collections::BTreeMap;
use std::ffi::c_ulong;
use std::io;

use nix::unistd::{SysconfVar, sysconf};
use pinfold_backend::Pid;
use pinfold_backend::kernel::{
    Call, Errno, NodeMemory, OsResult, PageSize, Paging, Region, Resident,
};
use pinfold_placement::Memory;
use pinfold_topo_model::{HugePages, NodeId, NodeSet};

use crate::errno::{During, missing_process_is_esrch};
use crate::policy::{self, Policy, node_mask};
use crate::threads::single_pid;
use crate::{Linux, files, mask, sys};

const STRICT: c_ulong = 1 << 0;
const MOVE: c_ulong = 1 << 1;

/// Pages in one `move_pages` call.
const BATCH: usize = 4096;
/// The most pages that one range may have: 16 TiB of ordinary ones.
const MAX_PAGES: u64 = 1 << 32;

impl Paging for Linux {
    fn page_size(&self) -> usize {
        page_size()
    }

    fn allowed_nodes(&self) -> OsResult<NodeSet> {
        if let Ok(allowed) = policy::allowed_nodes() {
            return Ok(mask::to_set(&allowed));
        }
        let status = files::read("/proc/thread-self/status")?;
        let listed = status
            .lines()
            .find_map(|line| line.strip_prefix("Mems_allowed_list:")?.parse().ok());
        let with_memory = || files::parse("/sys/devices/system/node/has_memory").ok();
        Ok(listed
            .or_else(with_memory)
            .unwrap_or_else(|| NodeId(0).into()))
    }

    fn node_memory(&self, node: NodeId) -> OsResult<NodeMemory> {
        let directory = format!("/sys/devices/system/node/node{node}");
        let (meminfo, pools) = match files::read(format!("{directory}/meminfo")) {
            Ok(meminfo) => (meminfo, format!("{directory}/hugepages")),
            // A kernel without NUMA support has one implied node.
            Err(_)
                if node == NodeId(0) && files::read("/sys/devices/system/node/online").is_err() =>
            {
                (
                    files::read("/proc/meminfo")?,
                    "/sys/kernel/mm/hugepages".to_owned(),
                )
            }
            Err(error) => return Err(error),
        };
        Ok(NodeMemory {
            available_bytes: available_bytes(&meminfo),
            huge_pages: huge_pages(&pools)?,
        })
    }

    fn policy(&self) -> OsResult<Memory> {
        Policy::read(None)
            .and_then(|policy| policy.decode())
            .during(Call::GetPolicy, "")
    }

    fn set_policy(&self, memory: &Memory) -> OsResult<()> {
        Policy::encode(memory)
            .and_then(|policy| sys::set_mempolicy(policy.mode, &policy.nodes))
            .during(Call::SetPolicy, memory)
    }

    fn range_policy(&self, address: usize) -> OsResult<Memory> {
        let policy = Policy::read(Some(address)).and_then(|policy| policy.decode());
        policy.during(Call::GetPolicy, format_args!("{address:#x}"))
    }

    fn bind_range(&self, region: Region, memory: &Memory, resident: Resident) -> OsResult<()> {
        let flags = match resident {
            Resident::Leave => 0,
            Resident::Refuse => STRICT,
            Resident::Move => MOVE,
            Resident::MoveOrFail => MOVE | STRICT,
        };
        let bind = |policy: Policy| {
            sys::mbind(
                region.address,
                whole_len(region)?,
                policy.mode,
                &policy.nodes,
                flags,
            )
        };
        Policy::encode(memory)
            .and_then(bind)
            .during(Call::BindRange, format_args!("{region} {memory}"))
    }

    fn populate(&self, region: Region) -> OsResult<()> {
        populate(region).during(Call::Populate, region)
    }

    fn locate(&self, region: Region) -> OsResult<Vec<Option<NodeId>>> {
        locate(region).during(Call::Locate, region)
    }

    fn resident_bytes(&self, process: Pid) -> OsResult<BTreeMap<NodeId, u64>> {
        Ok(bytes_per_node(&numa_maps(process)?))
    }

    fn migrate_pages(&self, process: Pid, from: &NodeSet, to: &NodeSet) -> OsResult<()> {
        single_pid(process)
            .and_then(|id| sys::migrate_pages(id, &node_mask(from)?, &node_mask(to)?))
            .during(Call::MigratePages, process)
    }
}

fn page_size() -> usize {
    // Linux always answers this one.
    let bytes = sysconf(SysconfVar::PAGE_SIZE).ok().flatten();
    bytes.map_or(4096, |bytes| bytes as usize)
}

/// A range's length in bytes, rounded up to whole pages. The range must start a page and have at
/// most `MAX_PAGES`.
fn whole_len(region: Region) -> io::Result<usize> {
    let (base, page) = (page_size(), region.page_bytes(page_size()));
    let len = region.len.checked_next_multiple_of(page).filter(|&len| {
        region.address.is_multiple_of(page)
            && region.address.checked_add(len).is_some()
            && (len / base) as u64 <= MAX_PAGES
    });
    len.ok_or_else(|| nix::Error::EINVAL.into())
}

fn populate(region: Region) -> io::Result<()> {
    let len = whole_len(region)?;
    match sys::populate(region.address, len) {
        _ if len == 0 => Ok(()),
        // A kernel that rejects even an empty range is older than 5.14, and lacks
        // `MADV_POPULATE_WRITE`.
        Err(_) if sys::populate(page_size(), 0).is_err() => touch_each_page(region, len),
        result => result,
    }
}

fn touch_each_page(region: Region, len: usize) -> io::Result<()> {
    let stride = match region.pages {
        PageSize::Huge(_) => region.page_bytes(page_size()),
        _ => page_size(),
    };
    (region.address..region.address + len)
        .step_by(stride)
        .try_for_each(sys::touch)
}

fn locate(region: Region) -> io::Result<Vec<Option<NodeId>>> {
    let end = region.address + whole_len(region)?;
    let mut addresses = (region.address..end).step_by(region.page_bytes(page_size()));
    let mut nodes = Vec::new();
    loop {
        let pages: Vec<usize> = addresses.by_ref().take(BATCH).collect();
        // The kernel leaves statuses unwritten when it stops early.
        let mut statuses = vec![-(nix::Error::ENOENT as i32); pages.len()];
        sys::locate_pages(&pages, &mut statuses)?;
        nodes.extend(
            statuses
                .iter()
                .map(|&status| status.try_into().ok().map(NodeId)),
        );
        if pages.len() < BATCH {
            return Ok(nodes);
        }
    }
}

fn available_bytes(meminfo: &str) -> Option<u64> {
    let bytes = |key: &str| {
        let kibibytes: u64 = meminfo
            .split_whitespace()
            .skip_while(|word| *word != key)
            .nth(1)?
            .parse()
            .ok()?;
        Some(kibibytes * 1024)
    };
    let reclaimable = ["Active(file):", "Inactive(file):", "SReclaimable:"];
    Some(bytes("MemFree:")? + reclaimable.into_iter().filter_map(bytes).sum::<u64>())
}

fn huge_pages(directory: &str) -> OsResult<Vec<HugePages>> {
    let mut pools = Vec::new();
    for entry in files::list(directory).unwrap_or_default() {
        let name = entry.file_name();
        let size = name.to_str().and_then(|name| {
            name.strip_prefix("hugepages-")?
                .strip_suffix("kB")?
                .parse::<u64>()
                .ok()
        });
        if let Some(kibibytes) = size {
            pools.push(HugePages {
                page_bytes: kibibytes * 1024,
                total: files::parse(entry.path().join("nr_hugepages"))?,
                free: files::parse(entry.path().join("free_hugepages"))?,
            });
        }
    }
    pools.sort_by_key(|pool| pool.page_bytes);
    Ok(pools)
}

pub(crate) fn numa_maps(process: Pid) -> OsResult<String> {
    files::read(format!("/proc/{process}/numa_maps")).map_err(|mut error| {
        if error.errno == Errno::ENOENT && files::read(format!("/proc/{process}/stat")).is_ok() {
            error.errno = Errno::ENOSYS;
        }
        missing_process_is_esrch(error)
    })
}

pub(crate) fn bytes_per_node(numa_maps: &str) -> BTreeMap<NodeId, u64> {
    let mut bytes = BTreeMap::new();
    for line in numa_maps.lines() {
        let fields = || line.split(' ').filter_map(|field| field.split_once('='));
        let page = fields()
            .find(|(key, _)| *key == "kernelpagesize_kB")
            .and_then(|(_, size)| size.parse::<u64>().ok());
        for (key, pages) in fields() {
            if let (Some(Ok(node)), Ok(pages)) =
                (key.strip_prefix('N').map(str::parse), pages.parse::<u64>())
            {
                *bytes.entry(NodeId(node)).or_default() +=
                    pages * page.map_or(page_size() as u64, |size| size * 1024);
            }
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numa_maps_counts_pages_of_every_size() {
        let maps = "55d0 prefer (many):0-1 file=/opt/a\\040N1\\0759 mapped=3 N0=2 N1=1 kernelpagesize_kB=4\n\
                    7f00 weighted interleave=static:1,64 huge anon=2 N64=2 kernelpagesize_kB=2048\n\
                    7fff default";
        let expected = [(NodeId(0), 8192), (NodeId(1), 4096), (NodeId(64), 4 << 20)];
        assert_eq!(bytes_per_node(maps), expected.into());
    }

    #[test]
    fn reclaimable_cache_is_available() {
        let meminfo = "Node 1 MemTotal: 900 kB\nNode 1 MemFree:  10 kB\nNode 1 Active(anon): 500 kB\n\
                       Node 1 Active(file): 20 kB\nNode 1 Inactive(file): 30 kB\nNode 1 SReclaimable: 4 kB";
        assert_eq!(available_bytes(meminfo), Some(64 * 1024));
        assert_eq!(available_bytes(""), None);
    }

    #[test]
    fn touching_keeps_contents_and_refuses_holes() {
        let page = page_size();
        let bytes = vec![7u8; 4 * page];
        let region = Region::new(bytes.as_ptr().addr().next_multiple_of(page), 2 * page);
        touch_each_page(region, region.len).unwrap();
        assert!(std::hint::black_box(bytes).iter().all(|&byte| byte == 7));
        let hole = touch_each_page(Region::new(0, page), page).unwrap_err();
        assert_eq!(hole.raw_os_error(), Some(nix::Error::EFAULT as i32));
    }
}
