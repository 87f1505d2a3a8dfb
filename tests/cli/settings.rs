//! Layers of settings, and what they change.

use std::fs;
use std::process::Command;

use pinfold::Plan;
use pinfold::settings::Settings;
use tempfile::TempDir;

use crate::support::{Finish, pinfold};

/// A system file and a user file.
struct Files(TempDir);

impl Files {
    fn new(system: &str, user: &str) -> Self {
        let directory = TempDir::new().unwrap();
        fs::create_dir(directory.path().join("pinfold")).unwrap();
        fs::write(directory.path().join("system.toml"), system).unwrap();
        fs::write(directory.path().join("pinfold/config.toml"), user).unwrap();
        Self(directory)
    }

    fn pinfold(&self, words: &str) -> Command {
        let mut command = pinfold(words.split(' '));
        command
            .env("PINFOLD_SYSTEM_CONFIG", "system.toml")
            .env("XDG_CONFIG_HOME", ".")
            .env_remove("PINFOLD_LEDGER")
            .current_dir(self.0.path());
        command
    }
}

#[test]
fn each_layer_overrides_those_before_it() {
    let files = Files::new(
        "reserve = 0\nbind = 'numa'\nbank_count = 4\nbank_buffers = 8\ncgroup_root = '/sys/fs/cgroup/jobs'",
        "\u{feff}# mine\r\n\r\nBind = 'Core'\r\nbank-count = 8\r\nbank_buffers = '4'\r\ncgroup_root = ''\r\n",
    );
    let shown = files
        .pinfold("config -v --bank-buffers 64")
        .envs([
            ("PINFOLD_BANK_COUNT", "16"),
            ("PINFOLD_BANK_BUFFERS", "32"),
            ("PINFOLD_RESERVE", ""),
        ])
        .succeeds();
    insta::assert_snapshot!(shown, @r"
    SETTING           VALUE        FROM
    backend           auto         default
    topology          -            default
    ledger            -            default
    cgroup_root       -            ./pinfold/config.toml:6
    slurm_conf        -            default
    gres_conf         -            default
    reserve           0            system.toml:1
    bind              core         ./pinfold/config.toml:3
    mem_policy        first-touch  default
    arena_min_shard   32MiB        default
    bank_count        16           PINFOLD_BANK_COUNT
    bank_buffers      64           flag
    bank_buffer_size  4KiB         default
    verbosity         verbose      flag
    ");
}

#[test]
fn a_mistake_is_named_with_its_place_and_the_nearest_name() {
    let cases = [
        (
            "\nreserved = 'core:0'",
            "./pinfold/config.toml:2: there is no setting \"reserved\"; the nearest is reserve",
        ),
        (
            "[bank]\ncount = 2",
            "config.toml:1: there is no setting \"bank\"",
        ),
        (
            "verbosity = 'quite'",
            "config.toml:1: verbosity: \"quite\" is none of quiet, normal, verbose; the nearest is quiet",
        ),
        (
            "bind = 'core'\nbank_count = 0",
            "config.toml:2: bank_count: \"0\" is not from 1 to 1024",
        ),
        ("reserve = [0, 1]", "config.toml:1: reserve: expected text"),
        (
            "ledger = '~/ledger.json'",
            "config.toml:1: ledger: the path must start with /",
        ),
        ("\n\nbind = core", "config.toml:3: "),
    ];
    for (text, cause) in cases {
        let message = Files::new("", text).pinfold("config").fails(2);
        assert!(message.contains(cause), "{message}");
    }
    let message = pinfold(["run", "true"])
        .env("PINFOLD_LEDGR", "/x")
        .fails(125);
    assert!(
        message.contains("the nearest is PINFOLD_LEDGER"),
        "{message}"
    );
    pinfold(["config"])
        .envs([("PINFOLD_RANK", "0"), ("PINFOLD_BIN", "x")])
        .succeeds();
}

#[test]
fn settings_fill_in_what_a_job_leaves_out() {
    let files = Files::new(
        "backend = 'sim'\ntopology = 'pack:2 numa:1 core:4 pu:2'\nreserve = 'core:0'",
        "mem_policy = 'bind'\nbank_count = 8\nbank_buffers = 8",
    );
    fs::write(
        files.0.path().join("job.toml"),
        "cores = 1\n[banks]\ncount = 2",
    )
    .unwrap();
    let plan = |flags| {
        Plan::from_json(
            &files
                .pinfold(&format!("plan --job job.toml --format json{flags}"))
                .succeeds(),
        )
        .unwrap()
    };
    let placed = |plan: Plan| {
        format!(
            "{} {}",
            plan.tasks[0].cpus.as_ref().unwrap(),
            plan.tasks[0].memory
        )
    };

    assert_eq!(placed(plan("")), "2-3 bind:0");
    assert_eq!(
        placed(plan(" --reserve package:0 --mem-policy first-touch")),
        "8-9 first-touch"
    );
    let banks = plan("").job.banks.unwrap();
    assert_eq!((banks.count, banks.buffers), (Some(2), Some(8)));
    let run = files.pinfold("run -v -c 1 -- false").outcome();
    assert!(
        run.stdout.starts_with("# simulated")
            && run.stderr == "pinfold: rank 0: CPUs 2-3, memory bind:0\n",
        "{run:?}"
    );
}

#[test]
fn the_printed_file_reads_back() {
    let text = pinfold([
        "config",
        "--format",
        "toml",
        "--reserve",
        "core:0",
        "--ledger",
        "/a \"b\"\\c",
    ])
    .succeeds();
    let files = Files::new("", &text.replace("\n# b", "\nb"));
    let mut settings = Settings::default();
    settings
        .read_file(&files.0.path().join("pinfold/config.toml"))
        .unwrap();
    assert_eq!(
        (settings.reserve, settings.ledger),
        ("core:0".parse().ok(), Some("/a \"b\"\\c".into()))
    );
}

#[test]
fn the_manual_lists_every_setting_as_the_table_declares_it() {
    let page = include_str!("../../docs/settings.md");
    for setting in Settings::default().describe() {
        let default = setting
            .default
            .map(|value| format!("`{value}` "))
            .unwrap_or_default();
        let row = format!(
            "| `{}` | {} | {default}| {} |",
            setting.name, setting.description, setting.valid
        );
        assert!(page.contains(&row), "{row}");
    }
}
