//! Files as they really arrive: compressed, cut short, in another encoding or of another program.

use std::io::Write;

use tar::{Builder, Header};
use tempfile::NamedTempFile;

use crate::support::{Finish, Outcome, pinfold};

const MACHINE: &str = "pack:2 numa:1 core:4 pu:1";

/// Runs a command in which `FILE` stands for a file with this content.
fn with_file(words: &[&str], content: impl AsRef<[u8]>) -> Outcome {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    let path = file.path().to_str().unwrap();
    let mut command = pinfold(words.iter().map(|word| word.replace("FILE", path)));
    if words[0] == "config" {
        command
            .env("PINFOLD_SYSTEM_CONFIG", path)
            .env_remove("PINFOLD_LEDGER");
    }
    let mut outcome = command.outcome();
    outcome.stdout = outcome.stdout.replace(path, "FILE");
    outcome
}

#[track_caller]
fn online(source: impl AsRef<[u8]>) -> Result<String, String> {
    let outcome = with_file(&["cpus", "-t", "FILE", "all"], source);
    match outcome.status {
        Some(0) => Ok(outcome.stdout.trim().to_owned()),
        Some(2) => Err(outcome.stderr),
        _ => panic!("{outcome:?}"),
    }
}

/// A tar of machines with two CPUs and no `online` file, so that every part of it is a machine too.
fn tar(roots: &[&str]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for root in roots {
        for cpu in 0..2 {
            let mut header = Header::new_gnu();
            header.set_size(2);
            let path = format!("{root}/sys/devices/system/cpu/cpu{cpu}/online");
            builder.append_data(&mut header, path, &b"1\n"[..]).unwrap();
        }
    }
    builder.into_inner().unwrap()
}

/// The same content under gzip, bzip2 and xz.
fn compressed(content: &[u8]) -> [Vec<u8>; 3] {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    let options = lzma_rust2::XzOptions::with_preset(0);
    let mut xz = lzma_rust2::XzWriter::new(Vec::new(), options).unwrap();
    for encoder in [&mut gzip as &mut dyn Write, &mut bzip2, &mut xz] {
        encoder.write_all(content).unwrap();
    }
    [gzip.finish(), bzip2.finish(), xz.finish()].map(Result::unwrap)
}

#[test]
fn any_machine_may_be_compressed_and_none_may_be_cut_short() {
    let export = |format| pinfold(["topo", "-t", "pu:2", "--format", format]).succeeds();
    for content in [tar(&["node"]), export("xml").into(), export("json").into()] {
        for file in compressed(&content) {
            assert_eq!(online(&file).as_deref(), Ok("0-1"));
            for end in [file.len() / 2, file.len() - 1] {
                assert!(online(&file[..end]).unwrap_err().contains("cut short"));
            }
        }
    }
}

#[test]
fn a_truncated_tar_is_refused_wherever_it_is_cut() {
    let whole = tar(&["node"]);
    for end in (512..=whole.len() - 1024).step_by(256) {
        let [gzip, ..] = compressed(&whole[..end]);
        for file in [&whole[..end], &gzip] {
            assert!(online(file).unwrap_err().contains("cut short"), "{end}");
        }
    }
}

#[test]
fn an_archive_of_two_machines_is_refused() {
    let refusal = online(tar(&["all/n1", "all/n10"])).unwrap_err();
    assert!(refusal.contains(r#""all/n1/" and "all/n10/""#), "{refusal}");
}

#[test]
fn a_compressed_file_is_bounded_by_what_it_unpacks_to() {
    for stream in compressed(&vec![b' '; 1 << 20]) {
        let refusal = online(stream.repeat(65)).unwrap_err();
        assert!(
            refusal.contains("the unpacked file is past the limit of 64MiB"),
            "{refusal}"
        );
    }
}

#[test]
fn other_programs_reports_point_to_capture() {
    for report in [
        "Architecture:  x86_64\nCPU(s):  8\nL2 cache:  4 MiB (8 instances)\nMitigation: a/b\n",
        "# CPU,Core,Socket,Node\n0,0,0,0\n1,1,0,0\n",
        "CPU NODE SOCKET CORE L1d:L1i:L2:L3\n  0    0      0    0 0:0:0:0\n",
        "{\n\"lscpu\": [{\"field\": \"CPU(s):\", \"data\": \"8\"}]}",
        "{\n\"cpus\": [{\"cpu\": 0, \"node\": 0}]}",
        "available: 2 nodes (0-1)\nnode 0 cpus: 0 1\nnode distances:\n",
        "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV4\t0-7\n",
        "<?xml version=\"1.0\" ?>\n<nvidia_smi_log></nvidia_smi_log>",
        "Machine (16GB total)\n  Package L#0\n    Core L#0 + PU L#0 (P#0)\n",
    ] {
        let pasted = pinfold(["topo", "-t", report]).fails(2);
        for refusal in [online(report).unwrap_err(), pasted] {
            assert!(
                refusal.contains("-t takes") && refusal.contains("pinfold capture"),
                "{refusal}"
            );
        }
    }
    assert!(
        online("pakc:2 pu:2")
            .unwrap_err()
            .contains("pakc:2: the type")
    );
}

#[test]
fn every_text_file_reads_the_same_however_it_was_saved() {
    let plan = pinfold(["plan", "-t", MACHINE, "-n2", "--format=json"]).succeeds();
    let xml = pinfold(["topo", "-t", MACHINE, "--format=xml"]).succeeds();
    let cases: [(&[&str], &str); 9] = [
        (&["topo", "-t", "FILE"], "# é\npack:2\npu:2\n"),
        (&["topo", "-t", "FILE"], &(xml + "<!-- é -->")),
        (
            &["plan", "-t", MACHINE, "--job", "FILE"],
            "# é\ntasks = 3\n",
        ),
        (
            &["plan", "-t", MACHINE, "--hosts", "FILE"],
            "# é\na slots=1\nb slots=2\n",
        ),
        (
            &["plan", "-t", MACHINE, "--hosts=3", "--srun", "-F FILE"],
            "# é\nn1\nn2\n",
        ),
        (
            &["plan", "-t", MACHINE, "--mpirun", "--rankfile FILE"],
            "# é\nrank 0=a slot=1\nrank 1=a slot=5\n",
        ),
        (&["check", "-t", MACHINE, "FILE"], &plan),
        (&["config"], "# é\nreserve = 'core:0'\n"),
        (
            &["ledger", "replay", "-t", MACHINE, "FILE"],
            "{\"admit\":\"a\",\"cpus\":2}\n{\"release\":\"a\"}\n",
        ),
    ];
    for (words, text) in cases {
        let clean = with_file(words, text);
        assert_eq!(clean.status, Some(0), "{clean:?}");
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
        let saved: [Vec<u8>; 5] = [
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            windows.clone().into(),
            text.replace('\n', "\r").into(),
            text.chars().map(|latin1| latin1 as u8).collect(),
        ];
        for bytes in saved {
            let outcome = with_file(words, bytes);
            assert_eq!(
                (outcome.status, &outcome.stdout),
                (Some(0), &clean.stdout),
                "{words:?}"
            );
        }
    }
}

#[test]
fn a_path_in_another_encoding_is_not_taken_for_some_other_path() {
    let outcome = with_file(&["config"], b"ledger = '/home/jos\xe9/ledger'");
    assert!(outcome.stderr.contains("not UTF-8"), "{outcome:?}");
}

#[test]
fn a_mask_without_quotes_is_a_mask() {
    let plan = ["plan", "-t", MACHINE, "--format=taskset", "--job", "FILE"];
    assert_eq!(
        with_file(&plan, "within = 0x6").stdout,
        "taskset --cpu-list 1-2\n"
    );
    assert_eq!(
        with_file(&plan, "cpu-list = [0x3]").stdout,
        "taskset --cpu-list 0-1\n"
    );
    let settings = with_file(&["config", "--format=toml"], "reserve = 0x3").stdout;
    assert!(settings.contains("reserve = \"0x3\""), "{settings}");
}

#[test]
fn a_node_has_one_number_and_a_reservation_may_be_offline() {
    let cpus = |machine: &str, flags: &str| {
        let mut plan = pinfold(["plan", "--format=numactl", "-t", machine]);
        plan.args(flags.split(' ')).succeeds()
    };
    let crossed = "pack:2 [numa(indexes=1,0)] core:2 pu:1";
    assert_eq!(
        cpus(crossed, "--within numa:1 --mem-policy bind:1"),
        "numactl --physcpubind=0-1 --membind=1\n"
    );
    let calculate = |flags: &[&str]| {
        pinfold(["cpus", "-t", crossed, "numa:1"])
            .args(flags)
            .succeeds()
    };
    assert_eq!(
        [calculate(&[]), calculate(&["--logical-input"])],
        ["0-1\n", "2-3\n"]
    );

    let offline = "pu:3(indexes=0,2,3)";
    assert_eq!(
        cpus(offline, "--within 0-2 --reserve 1"),
        "numactl --physcpubind=0,2\n"
    );
    assert!(
        pinfold(["cpus", "-t", offline, "1"])
            .fails(2)
            .contains("the online CPUs are 0,2-3")
    );
}
