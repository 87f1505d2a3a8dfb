//! Other processes, as `/proc` shows them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use pinfold_backend::Pid;
use pinfold_backend::kernel::{
    Activity, Call, Errno, Footprint, Inspect, OsError, OsResult, ProcessEntry,
};
use pinfold_placement::{Memory, MemoryPolicy};

use crate::errno::{During, missing_process_is_esrch};
use crate::paging::{bytes_per_node, numa_maps};
use crate::stat::Stat;
use crate::{Linux, files};

impl Inspect for Linux {
    fn process_table(&self) -> OsResult<Vec<ProcessEntry>> {
        let user = fs::metadata("/proc/self")
            .during(Call::Read, "/proc/self")?
            .uid();
        // A process that cannot be read has ended, or is hidden from us.
        let entry = |directory: fs::DirEntry| {
            let pid = Pid(directory.file_name().to_str()?.parse().ok()?);
            let stat = Stat::of(pid).ok()?;
            (!stat.process_has_ended() && !stat.is_kernel_thread).then_some(ProcessEntry {
                pid,
                parent: stat.parent,
                name: stat.name,
                same_user: directory.metadata().ok()?.uid() == user,
            })
        };
        let mut table: Vec<_> = files::list("/proc")?
            .into_iter()
            .filter_map(entry)
            .collect();
        table.sort_unstable_by_key(|entry| entry.pid);
        Ok(table)
    }

    fn activity(&self, process: Pid, thread: Pid) -> OsResult<Activity> {
        let path = format!("/proc/{process}/task/{thread}/stat");
        let stat = Stat::read(&path)?;
        if stat.thread_has_ended() {
            return Err(OsError::new(Call::Read, path, Errno::ESRCH));
        }
        Ok(Activity {
            cpu: stat.cpu,
            runnable: stat.state == 'R',
        })
    }

    fn thread_name(&self, process: Pid, thread: Pid) -> OsResult<String> {
        let line = files::read(format!("/proc/{process}/task/{thread}/comm"))
            .map_err(missing_process_is_esrch)?;
        Ok(line.strip_suffix('\n').unwrap_or(&line).to_owned())
    }

    fn footprint(&self, process: Pid) -> OsResult<Footprint> {
        let unknown = || {
            OsError::new(
                Call::Read,
                format_args!("the memory of {process}"),
                Errno::ENOSYS,
            )
        };
        footprint(&numa_maps(process)?).ok_or_else(unknown)
    }

    fn environment(&self, process: Pid) -> OsResult<BTreeMap<String, String>> {
        let text =
            files::read(format!("/proc/{process}/environ")).map_err(missing_process_is_esrch)?;
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        Ok(pairs
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect())
    }
}

/// `None` if the maps are empty, as those of an exiting process are, or have an unknown policy.
fn footprint(numa_maps: &str) -> Option<Footprint> {
    // A mapping without a policy of its own shows the thread's policy, and a stack has none of its
    // own in practice.
    let stack = numa_maps
        .lines()
        .find(|line| line.split(' ').any(|field| field == "stack"));
    let policy = policy(stack.or(numa_maps.lines().next())?.split_once(' ')?.1)?;
    let data: Vec<_> = numa_maps.lines().filter(|line| holds_data(line)).collect();
    Some(Footprint {
        policy,
        bytes: bytes_per_node(&data.join("\n")),
    })
}

fn holds_data(mapping: &str) -> bool {
    const SHARED_MEMORY: [&str; 4] = ["/dev/shm/", "/dev/zero", "/memfd:", "/SYSV"];
    let mut fields = mapping.split(' ');
    fields
        .find_map(|field| field.strip_prefix("file="))
        .is_none_or(|file| {
            SHARED_MEMORY.iter().any(|prefix| file.starts_with(prefix))
                || fields.any(|field| field == "huge")
        })
}

/// Reads the `MODE[=FLAGS][:NODES]` at the start of `text`. Some modes have a space in them.
fn policy(text: &str) -> Option<Memory> {
    let modes = [
        ("default", MemoryPolicy::FirstTouch),
        ("local", MemoryPolicy::Local),
        ("bind", MemoryPolicy::Bind),
        ("prefer (many)", MemoryPolicy::Prefer),
        ("prefer", MemoryPolicy::Prefer),
        ("interleave", MemoryPolicy::Interleave),
        ("weighted interleave", MemoryPolicy::Weighted),
    ];
    let (policy, rest) = modes
        .into_iter()
        .find_map(|(name, policy)| Some((policy, text.strip_prefix(name)?)))?;
    let nodes = match rest.split(' ').next()?.split_once(':') {
        Some((_flags, nodes)) => nodes.parse().ok()?,
        None => Default::default(),
    };
    Some(Memory { policy, nodes })
}

#[cfg(test)]
mod tests {
    use pinfold_topo_model::NodeId;

    use super::*;

    #[test]
    fn every_mode_is_read_with_its_nodes() {
        for (text, expected) in [
            ("default file=/a:1", "first-touch"),
            ("local", "local"),
            ("bind=static|balancing:0,2 stack", "bind:0,2"),
            ("prefer:1", "prefer:1"),
            ("prefer (many)=relative:0-1 heap", "prefer:0-1"),
            ("interleave:0-3", "interleave:0-3"),
            ("weighted interleave=static:2-3 anon=1", "weighted:2-3"),
        ] {
            assert_eq!(policy(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn data_counts_and_files_do_not() {
        let maps = "1000 bind:0 file=/usr/lib/libc.so.6 mapped=9 N3=9 kernelpagesize_kB=4\n\
                    2000 interleave:0-1 anon=2 N0=1 N1=1 kernelpagesize_kB=4\n\
                    3000 bind:0 file=/dev/shm/ring dirty=1 N1=1 kernelpagesize_kB=4\n\
                    4000 bind:0 file=/mnt/pool/a huge dirty=1 N2=1 kernelpagesize_kB=2048\n\
                    5000 bind:0 stack anon=1 N0=1 kernelpagesize_kB=4";
        let Footprint { policy, bytes } = footprint(maps).unwrap();
        assert_eq!(policy.to_string(), "bind:0");
        assert_eq!(
            bytes,
            [(NodeId(0), 8192), (NodeId(1), 8192), (NodeId(2), 2 << 20)].into()
        );
    }
}
