//! `topo`, `cpus` and `capture`, and every kind of source.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::Value;
use tar::{Builder, EntryType, Header};

use crate::support::{Finish, pinfold};

const ONLINE: &str = "sys/devices/system/cpu/online";

fn json(source: &Path) -> Value {
    serde_json::from_str(
        &pinfold(["topo", "--format=json", "-t"])
            .arg(source)
            .succeeds(),
    )
    .unwrap()
}

fn refusal(source: impl AsRef<Path>) -> String {
    pinfold(["topo", "-t"]).arg(source.as_ref()).fails(2)
}

fn cpus(machine: &str, args: &str) -> String {
    let machine = format!("fixtures/machines/{machine}");
    pinfold(["cpus", "-t", &machine])
        .args(args.split(' '))
        .succeeds()
        .trim_end()
        .to_owned()
}

fn archive(path: &Path, fill: impl FnOnce(&mut Builder<GzEncoder<File>>)) {
    let mut builder = Builder::new(GzEncoder::new(
        File::create(path).unwrap(),
        Compression::fast(),
    ));
    fill(&mut builder);
    builder.into_inner().unwrap().finish().unwrap();
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header
}

#[test]
fn every_fixture_fits_one_screen() {
    let fixtures = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/machines")).unwrap();
    let mut fixtures: Vec<_> = fixtures.map(|entry| entry.unwrap().path()).collect();
    fixtures.sort();
    let mut all = String::new();
    for fixture in fixtures {
        let text = pinfold(["topo", "-t"]).arg(&fixture).succeeds();
        assert!(
            text.lines().count() <= 24 && text.lines().all(|line| line.len() <= 80),
            "{text}"
        );
        all += &format!("== {}\n{text}\n", fixture.file_name().unwrap().display());
    }
    insta::assert_snapshot!(all);
}

#[test]
fn json_and_xml_read_back_whatever_the_file_is_called() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, file) = (
        "fixtures/machines/epyc-nps4.txt",
        scratch.path().join("node:7"),
    );
    for format in ["json", "xml"] {
        fs::write(
            &file,
            pinfold(["topo", "-t", source, "--format", format]).succeeds(),
        )
        .unwrap();
        assert_eq!(json(&file), json(source.as_ref()));
    }
}

#[test]
fn a_capture_is_this_machine() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("here.tar.gz");
    // The second replaces the first.
    for _ in 0..2 {
        pinfold(["capture"]).arg(&file).succeeds();
    }
    let live = serde_json::from_str(&pinfold(["topo", "--format=json"]).succeeds()).unwrap();
    assert_eq!(stable_facts(json(&file)), stable_facts(live));
}

/// Removes the amounts of free memory, which change, and the UUIDs, which a capture leaves out.
fn stable_facts(mut value: Value) -> Value {
    match &mut value {
        Value::Object(object) => {
            object.retain(|key, _| {
                !["free_bytes", "reclaimable_bytes", "free", "uuid"].contains(&key.as_str())
            });
            object
                .values_mut()
                .for_each(|value| *value = stable_facts(value.take()));
        }
        Value::Array(values) => values
            .iter_mut()
            .for_each(|value| *value = stable_facts(value.take())),
        _ => {}
    }
    value
}

#[test]
fn capture_replaces_nothing_but_an_archive() {
    let notes = tempfile::NamedTempFile::new().unwrap();
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut zipped, b"a,b").unwrap();
    for content in [b"my notes".to_vec(), zipped.finish().unwrap()] {
        fs::write(&notes, &content).unwrap();
        assert!(
            pinfold(["capture"])
                .arg(notes.path())
                .fails(2)
                .contains("left alone")
        );
        assert_eq!(fs::read(&notes).unwrap(), content);
    }
}

#[test]
fn a_directory_and_its_archive_are_one_machine() {
    let scratch = tempfile::tempdir().unwrap();
    let (root, file) = (scratch.path().join("root"), scratch.path().join("root.tgz"));
    let online = root.join(ONLINE);
    fs::create_dir_all(online.parent().unwrap()).unwrap();
    // Longer than one read.
    let even: Vec<_> = (0..2000).map(|core| (2 * core).to_string()).collect();
    fs::write(online.with_file_name("present"), even.join(",")).unwrap();
    symlink("present", &online).unwrap();
    archive(&file, |builder| {
        builder.follow_symlinks(false);
        builder.append_dir_all("./dumps/node7", &root).unwrap();
    });
    assert_eq!(json(&root)["cpus"], even.join(","));
    assert_eq!(json(&file), json(&root));

    fs::remove_file(&online).unwrap();
    symlink("online", &online).unwrap();
    assert!(refusal(&root).contains(&format!("root: {ONLINE}: ")));
}

#[test]
fn an_archive_follows_hard_links_and_no_link_leaves_it() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("links.tar.gz");
    archive(&file, |builder| {
        let mut link = |kind, path: &str, target| {
            builder
                .append_link(&mut header(kind, 0), path, target)
                .unwrap()
        };
        link(EntryType::Link, &format!("m/{ONLINE}"), "m/sys/possible");
        link(EntryType::Symlink, "m/proc", "../../../../../../../../proc");
        builder
            .append_data(
                &mut header(EntryType::Regular, 3),
                "m/sys/possible",
                &b"4-7"[..],
            )
            .unwrap();
    });
    assert!(
        refusal(&file).contains("loop"),
        "proc/ is the archive's own, not this machine's"
    );
    archive(&file, |builder| {
        builder
            .append_data(
                &mut header(EntryType::Regular, 3),
                "m/sys/possible",
                &b"4-7"[..],
            )
            .unwrap();
        builder
            .append_link(
                &mut header(EntryType::Link, 0),
                format!("m/{ONLINE}"),
                "m/sys/possible",
            )
            .unwrap();
    });
    assert_eq!(json(&file)["cpus"], "4-7");
}

#[test]
fn bad_sources_are_named_with_their_cause() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("bad");
    let refuse = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        let message = refusal(&file);
        assert!(
            message.starts_with(&format!("pinfold: {}: ", file.display())),
            "{message}"
        );
        message
    };
    assert!(refuse(b"<topology>\n<object").contains("line 2: "));
    assert!(refuse(b"{\"version\": 1,\n").contains("line 2 column 0: "));
    assert!(refuse(b"\xff\xfe{\0").contains("EOF"));
    assert!(refuse(b"").contains("empty"));
    archive(&file, |builder| {
        builder
            .append_data(&mut header(EntryType::Regular, 1), ONLINE, &b"0"[..])
            .unwrap()
    });
    let whole = fs::read(&file).unwrap();
    assert!(refuse(&whole[..whole.len() - 4]).contains("damaged or cut short"));

    assert!(refusal("missing.xml").contains("missing.xml: No such file"));
    assert!(refusal("fixtures").contains("sys/devices/system/cpu: no online CPU"));
    assert!(refusal("pack:99999 core:99999").contains("past the limit of 65536 CPUs"));
}

#[test]
fn what_is_too_large_is_refused_from_its_header() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("large");
    File::create(&file).unwrap().set_len(1 << 30).unwrap();
    assert!(refusal(&file).contains("the file is past the limit of 64MiB"));
    for (kind, size, limit) in [
        (EntryType::Regular, 8 << 30, 256),
        (EntryType::GNULongName, 100 << 20, 16),
    ] {
        archive(&file, |builder| {
            builder
                .append_data(&mut header(kind, size), ONLINE, io::repeat(0).take(4096))
                .unwrap()
        });
        assert!(refusal(&file).contains(&format!("past the limit of {limit}MiB")));
    }
}

#[test]
fn cpus_prints_sets_ids_and_what_is_shared() {
    let xeon = |args| cpus("xeon-snc2.txt", args);
    assert_eq!(xeon("pack:1.core:0-1 ~pu:17"), "1,5,21");
    assert_eq!(xeon("--physical-input --single numa:1"), "1");
    assert_eq!(xeon("core:0 --format taskset"), "0x10001");
    assert_eq!(xeon("numa:1 --count core"), "4");
    assert_eq!([xeon("2 --index numa"), xeon("2 --os-id numa")], ["2", "2"]);
    assert_eq!(xeon("2 --logical-input --index numa"), "1");
    assert_eq!(
        cpus("xeon-hbm.json", "8 --logical-input --index numa"),
        "2,3"
    );
    assert!(xeon("0 --shares 2").starts_with("l3 package host (unknown: "));
    assert_eq!(cpus("gpu8-crossed.json", "gpu:0 --os-id numa"), "3");
    assert!(
        pinfold(["cpus", "-t", "pu:4", "pu:4"])
            .fails(2)
            .contains("pu:4 does not exist")
    );
}

#[test]
fn only_gpus_with_a_device_file_are_planned_unless_none_was_made_yet() {
    let root = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    write(ONLINE, "0-1");
    for minor in 0..2 {
        let pci = format!("0000:0{minor}:00.0");
        write(&format!("sys/bus/pci/devices/{pci}/class"), "0x030200");
        let information = format!("proc/driver/nvidia/gpus/{pci}/information");
        write(&information, &format!("Device Minor: {minor}"));
    }
    let plan = |tasks| {
        let mut plan = pinfold(["plan", "--format=json", "--gpus=1", "-n", tasks, "-t"]);
        plan.arg(root.path());
        plan
    };
    // A dump, a container without GPUs, and a host on which CUDA has not run yet.
    plan("2").succeeds();
    write("dev/null", "");
    plan("1").fails(1);
    write("dev/kmsg", "");
    plan("2").succeeds();

    write("dev/nvidiactl", "");
    write("dev/nvidia1", "");
    plan("2").fails(1);
    assert!(plan("1").succeeds().contains("0000:01:00.0"));
    let summary = pinfold(["topo", "-t"]).arg(root.path()).succeeds();
    assert!(summary.contains("1 x hidden GPU (NVIDIA)"), "{summary}");
}
