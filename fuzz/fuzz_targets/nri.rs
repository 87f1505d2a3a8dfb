//! All that a runtime can send to `pinfold-nri`: frames, messages, and the annotations in those.

#![no_main]

use std::io::{self, Read, Write};
use std::sync::{LazyLock, Mutex};

use pinfold::{CpuSet, Topology};
use pinfold_nri::wire::Link;
use pinfold_nri::{Node, serve};

static MACHINE: LazyLock<Topology> = LazyLock::new(|| {
    "pack:2 numa:1(memory=1GiB) l3:2 core:2 pu:2"
        .parse()
        .unwrap()
});

struct Socket<'a>(&'a [u8], &'a mut Vec<u8>);

impl Read for Socket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let node = Mutex::new(Node::new(&MACHINE, CpuSet::new()));
    let (mut sent, mut answers) = (Vec::new(), 0);
    let socket = Socket(bytes, &mut sent);
    let Err(_) = serve(socket, &node, &|_| CpuSet::new(), || answers += 1);

    // The plugin's registration and each of its answers must parse.
    let mut link = Link::new(io::Cursor::new(sent));
    (0..=answers).for_each(|_| drop(link.receive().unwrap()));

    // Any two containers have the same CPUs (shared containers) or disjoint ones.
    let node = node.into_inner().unwrap();
    let containers = node.cgroups().into_iter().flat_map(|pod| pod.containers);
    let sets = Vec::from_iter(containers.map(|(_, setting)| setting.cpus));
    for one in &sets {
        assert!(!one.is_empty());
        assert!(
            sets.iter()
                .all(|other| one == other || one.is_disjoint(other))
        );
    }
    node.status();
});
