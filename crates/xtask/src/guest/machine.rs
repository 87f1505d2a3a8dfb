//! A throw-away Linux guest under QEMU.
//!
//! The guest sees the host's files under a private overlay. So programs built on the host run
//! unchanged, and nothing that they write reaches the host. The guest has no network.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

/// CPUs are numbered in order: a core's threads are adjacent, and so are a node's cores.
pub(super) struct Machine {
    pub(super) packages: usize,
    pub(super) nodes_per_package: usize,
    pub(super) cores_per_node: usize,
    pub(super) threads_per_core: usize,
    /// These nodes have the highest ids. The first is near node 0, the second near node 1, and so
    /// on.
    pub(super) nodes_without_cpus: usize,
    pub(super) mib_per_node: usize,
    pub(super) system: System,
    /// More of the kernel's command line, such as `isolcpus=3`.
    pub(super) kernel_args: &'static str,
    /// More of QEMU's command line, such as devices.
    pub(super) qemu_args: &'static [&'static str],
    /// The name of a directory in the cache, and the conda-forge packages to install there. It is
    /// not added to `PATH`: the command finds it in `GUEST_PACKAGES`.
    pub(super) conda: Option<(&'static str, &'static [&'static str])>,
    /// Debian releases, such as `trixie`, each with packages to unpack with all that they depend
    /// on. The command finds the root of those files in a variable such as `GUEST_TRIXIE`.
    pub(super) debian: &'static [(&'static str, &'static [&'static str])],
    /// Whether the Python package is built first. The command finds it in `target/python`.
    pub(super) python_package: bool,
    pub(super) time_limit: Duration,
}

/// The kernel, and who sets up `/sys/fs/cgroup`.
pub(super) enum System {
    /// Linux 6.12 with an empty cgroup v2 tree.
    CgroupV2,
    /// Linux 6.1 with a v1 tree for each controller. Debian's 6.12 has no v1 cpusets.
    CgroupV1,
    /// Linux 6.12 with systemd as process 1. The command runs as a service.
    Systemd,
}

/// How a command ended in the guest.
pub(super) struct Run {
    pub(super) status: u8,
    pub(super) log: String,
}

impl Machine {
    /// 16 CPUs: node `n` has CPUs `4n` to `4n + 3`, and nodes 0 and 1 share a package.
    pub(super) const DEFAULT: Self = Self {
        packages: 2,
        nodes_per_package: 2,
        cores_per_node: 2,
        threads_per_core: 2,
        nodes_without_cpus: 0,
        mib_per_node: 512,
        system: System::CgroupV2,
        kernel_args: "",
        qemu_args: &[],
        conda: None,
        debian: &[],
        python_package: false,
        time_limit: Duration::from_secs(1200),
    };

    /// Boots, runs `command` as root in the root of the repository, and prints each line of its
    /// output after `label`.
    pub(super) fn run<'a>(
        &self,
        label: &str,
        command: impl IntoIterator<Item = &'a OsStr>,
    ) -> Result<Run> {
        let (linux, system) = match self.system {
            System::CgroupV2 => ("6.12", "cgroup-v2"),
            System::CgroupV1 => ("6.1", "cgroup-v1"),
            System::Systemd => ("6.12", "systemd"),
        };
        let image = cached("image", &[linux])?;
        let packages = self.packages()?;
        let job = tempfile::tempdir()?;
        let job = job.path();
        fs::copy(script("start"), job.join("start"))?;
        fs::write(job.join("system"), system)?;
        fs::write(job.join("command"), command_line(command, packages)?)?;
        File::create(job.join("log"))?;

        let qemu = self.qemu(&image).current_dir(job).spawn();
        let mut qemu = qemu.context("cannot start qemu-system-x86_64 (Debian: qemu-system-x86)")?;
        let followed = self.follow(&mut qemu, &job.join("log"), label);
        qemu.kill()?;
        qemu.wait()?;

        let read =
            |name| fs::read(job.join(name)).map(|b| String::from_utf8_lossy(&b).into_owned());
        match followed.and_then(|()| read("status").context("the command did not finish")) {
            Ok(status) => Ok(Run {
                status: status.trim().parse()?,
                log: read("log")?,
            }),
            Err(error) => bail!(
                "{error}; the console:\n{}",
                read("console").unwrap_or_default()
            ),
        }
    }

    /// The directories of the boot's own packages, each with the variable that names it.
    fn packages(&self) -> Result<Vec<(String, PathBuf)>> {
        let mut directories = Vec::new();
        if let Some((name, specs)) = self.conda {
            let directory = cached("packages", &[&[name], specs].concat())?;
            directories.push(("GUEST_PACKAGES".to_owned(), directory));
        }
        for &(suite, packages) in self.debian {
            let directory = cached("debian", &[&[suite], packages].concat())?;
            directories.push((format!("GUEST_{}", suite.to_uppercase()), directory));
        }
        Ok(directories)
    }

    /// Prints the log as it grows, until the guest powers off.
    fn follow(&self, qemu: &mut Child, log: &Path, label: &str) -> Result<()> {
        let (mut log, start) = (BufReader::new(File::open(log)?), Instant::now());
        let mut line = Vec::new();
        loop {
            let ended = qemu.try_wait()?.is_some();
            let is_late = start.elapsed() > self.time_limit;
            // Print only whole lines, since other guests print to the same terminal.
            while log.read_until(b'\n', &mut line)? > 0 || ((ended || is_late) && !line.is_empty())
            {
                if ended || is_late || line.ends_with(b"\n") {
                    println!("{label}{}", String::from_utf8_lossy(&line).trim_end());
                    line.clear();
                }
            }
            if ended {
                return Ok(());
            }
            ensure!(!is_late, "no end within {:?}", self.time_limit);
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    fn qemu(&self, image: &Path) -> Command {
        let cores = self.nodes_per_package * self.cores_per_node;
        let (packages, threads) = (self.packages, self.threads_per_core);
        let kernel_args = "console=ttyS0 quiet panic=-1 mitigations=off pinfold.guest";
        let mut qemu = Command::new("qemu-system-x86_64");
        // With several emulation threads, the kernel sometimes panics while it patches itself.
        qemu.args(["-machine", "q35", "-accel", "tcg,thread=single"])
            .args([
                "-cpu",
                "max,vendor=GenuineIntel",
                "-nodefaults",
                "-no-reboot",
            ])
            .args(["-display", "none", "-serial", "file:console"])
            .args([
                "-smp",
                &format!("sockets={packages},cores={cores},threads={threads}"),
            ])
            .args(self.memory_args())
            .arg("-kernel")
            .arg(image.join("vmlinuz"))
            .arg("-initrd")
            .arg(image.join("initrd"))
            .args(["-append", &format!("{kernel_args} {}", self.kernel_args)])
            .arg("-virtfs")
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            .args(["-virtfs", "local,path=.,mount_tag=job,security_model=none"])
            .args(self.qemu_args)
            .stdin(Stdio::null());
        qemu
    }

    fn memory_args(&self) -> Vec<String> {
        let with_cpus = self.packages * self.nodes_per_package;
        let nodes = with_cpus + self.nodes_without_cpus;
        let (mib, width) = (
            self.mib_per_node,
            self.cores_per_node * self.threads_per_core,
        );
        let mut args = vec!["-m".into(), format!("{}M", mib * nodes)];
        for node in 0..nodes {
            let mut numa = format!("node,nodeid={node},memdev=m{node}");
            if node < with_cpus {
                numa += &format!(",cpus={}-{}", node * width, (node + 1) * width - 1);
            }
            let memory = format!("memory-backend-ram,id=m{node},size={mib}M");
            args.extend(["-object".into(), memory, "-numa".into(), numa]);
        }
        for (a, b) in (0..nodes).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let distance = match b.checked_sub(with_cpus) {
                Some(nth) if nth % with_cpus == a => 14,
                Some(_) => 40,
                None if a / self.nodes_per_package == b / self.nodes_per_package => 12,
                None => 32,
            };
            args.extend([
                "-numa".into(),
                format!("dist,src={a},dst={b},val={distance}"),
            ]);
        }
        args
    }
}

fn script(name: &str) -> PathBuf {
    crate::root().join("crates/xtask/guest").join(name)
}

/// Runs a script of `guest/` and returns the cache directory that it prints. The script downloads
/// the contents on first use.
fn cached(name: &str, args: &[&str]) -> Result<PathBuf> {
    let made = Command::new("bash")
        .arg(script(name))
        .args(args)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(
        made.status.success(),
        "cannot make the {name} {}",
        args.join(" ")
    );
    Ok(OsStr::from_bytes(made.stdout.trim_ascii_end()).into())
}

/// The command that `guest/start` runs. Each word ends in a NUL, so none needs quoting.
fn command_line<'a>(
    command: impl IntoIterator<Item = &'a OsStr>,
    packages: Vec<(String, PathBuf)>,
) -> Result<Vec<u8>> {
    let mut path = OsString::from("PATH=");
    path.push(super::binary_directory()?);
    path.push(":/usr/sbin:/usr/bin:/sbin:/bin");
    let mut words: Vec<OsString> = vec!["env".into(), "-C".into(), crate::root().into(), path];
    words.push("HOME=/root".into());
    for (variable, directory) in packages {
        let parts = [variable.as_ref(), "=".as_ref(), directory.as_os_str()];
        words.push(OsString::from_iter(parts));
    }
    words.extend(command.into_iter().map(OsStr::to_owned));
    Ok(words
        .iter()
        .flat_map(|word| [word.as_bytes(), b"\0"].concat())
        .collect())
}
