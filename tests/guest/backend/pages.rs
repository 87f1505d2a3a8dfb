//! What only a real kernel can confirm about policies and pages.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use pinfold::MemoryPolicy::{Bind, Interleave, Local, Prefer, Weighted};
use pinfold::kernel::{Errno, PageSize, Paging, Region, Resident};
use pinfold::place::{Outcome, Shortfall};
use pinfold::plan::Memory;
use pinfold::{BackendError, Linux, NodeId, Place, Placement};

use super::{KernelSetting, command, passes, rerun, role, set, untouched};

#[test]
fn a_program_finds_its_policy_in_its_own_maps() {
    let policies = [
        (Bind, "3", "bind:3"),
        (Prefer, "3", "prefer:3"),
        (Prefer, "1,3", "prefer (many):1,3"),
        (Interleave, "0,3", "interleave:0,3"),
        (Weighted, "2-3", "weighted interleave:2-3"),
        (Local, "", "local"),
    ];
    for (policy, nodes, shown) in policies {
        let mut cat = command(&["cat", "/proc/self/numa_maps"]);
        cat.stdout(Stdio::piped());
        let mut child = Linux::new()
            .spawn(Placement::new().memory(policy, set(nodes)), cat)
            .unwrap();
        let mut maps = String::new();
        child
            .take_stdout()
            .unwrap()
            .read_to_string(&mut maps)
            .unwrap();
        assert!(child.wait().unwrap().success());
        assert_eq!(child.report().memory, Outcome::Applied);
        assert!(
            maps.lines()
                .all(|line| line.split_once(' ').unwrap().1.starts_with(shown)),
            "{maps}"
        );
    }
}

#[test]
fn libnuma_and_hwloc_read_a_programs_policy() {
    for (policy, name) in [(Bind, "bind"), (Interleave, "interleave")] {
        let script = format!(
            "numactl --show | grep -x 'policy: {name}' &&
             hwloc-bind --get --membind --nodeset | grep -x '0x00000006 ({name})'"
        );
        let placement = Placement::new().memory(policy, set("1-2"));
        let child = Linux::new().spawn(placement, command(&["sh", "-c", &script]));
        assert!(child.unwrap().wait().unwrap().success(), "{name}");
    }
}

#[test]
fn a_relative_policy_reads_back_as_the_nodes_in_force() {
    if role().is_none() {
        let script = "mkdir $0 && echo 2-3 >$0/cpuset.mems && echo 0 >$0/cgroup.procs && numactl --interleave=+1 \"$@\"";
        super::hierarchy();
        passes(rerun(
            &["sh", "-c", script, "/sys/fs/cgroup/relative"],
            "confined",
        ));
        return fs::remove_dir("/sys/fs/cgroup/relative").unwrap();
    }
    assert_eq!(Linux::new().policy().unwrap().to_string(), "interleave:3");
}

#[test]
fn weights_share_out_interleaved_pages() {
    let _weight = KernelSetting::new(
        "/sys/kernel/mm/mempolicy/weighted_interleave/node0",
        "3",
        "1",
    );
    let (linux, (_block, region)) = (Linux::new(), untouched(8 << 20));
    linux
        .place_range(region, Placement::new().memory(Weighted, set("0,3")))
        .unwrap();
    linux.populate(region).unwrap();
    let pages = linux.locate(region).unwrap();
    assert_eq!(
        pages
            .iter()
            .filter(|page| **page == Some(NodeId(0)))
            .count(),
        pages.len() * 3 / 4
    );
}

#[test]
fn transparent_huge_pages_interleave_whole() {
    let (linux, (_block, region)) = (Linux::new(), untouched(4 << 20));
    linux
        .bind_range(
            region,
            &Memory {
                policy: Interleave,
                nodes: set("1-2"),
            },
            Resident::Leave,
        )
        .unwrap();
    linux.populate(region).unwrap();
    let huge = linux
        .locate(Region {
            pages: PageSize::Transparent(2 << 20),
            ..region
        })
        .unwrap();
    assert_ne!(huge[0], huge[1]);
    assert_eq!(
        linux.locate(region).unwrap(),
        [[huge[0]; 512], [huge[1]; 512]].concat()
    );
}

#[test]
fn a_range_over_a_hole_is_refused() {
    let (linux, hole) = (Linux::new(), Region::new(4096, 4096));
    let bind = Memory {
        policy: Bind,
        nodes: set("0"),
    };
    assert_eq!(
        linux
            .bind_range(hole, &bind, Resident::Leave)
            .unwrap_err()
            .errno,
        Errno::EFAULT
    );
    assert_eq!(linux.populate(hole).unwrap_err().errno, Errno::ENOMEM);
    assert_eq!(linux.locate(hole), Ok(vec![None]));
}

#[test]
fn pages_that_cannot_move_do_not_pass_for_moved() {
    // The kernel leaves pages that other processes have mapped too, such as this program's code.
    if role().is_some() {
        println!("mapped");
        return std::thread::park();
    }
    let mut other = rerun(&[], "sharer").stdout(Stdio::piped()).spawn().unwrap();
    assert!(
        BufReader::new(other.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap().ends_with("mapped"))
    );
    let linux = Linux::new();
    let code = Region::new(
        (pages_that_cannot_move_do_not_pass_for_moved as fn() as usize) & !4095,
        4096,
    );
    let here = linux.locate(code).unwrap()[0].unwrap();
    let placed = linux.place_range(
        code,
        Placement::new().memory(Bind, NodeId(here.0 ^ 1).into()),
    );
    other.kill().unwrap();
    other.wait().unwrap();
    assert!(
        matches!(&placed, Err(BackendError::NotGranted { shortfall, .. }) if **shortfall == Shortfall::StrayPages { pages: 1 }),
        "{placed:?}"
    );
    assert_eq!(linux.range_policy(code.address), Ok(Memory::default()));
}

#[test]
fn a_nodes_huge_pages_are_read_as_granted() {
    let pool = "/sys/devices/system/node/node2/hugepages/hugepages-2048kB/nr_hugepages";
    let before = Linux::new().node_memory(NodeId(2)).unwrap();
    let _pool = KernelSetting::new(pool, "16", "0");
    let after = Linux::new().node_memory(NodeId(2)).unwrap();
    assert_eq!(
        (
            after.huge_pages[0].page_bytes,
            after.huge_pages[0].total,
            after.huge_pages[0].free
        ),
        (2 << 20, 16, 16)
    );
    assert!(
        after.available_bytes < before.available_bytes && before.available_bytes < Some(512 << 20)
    );
}
