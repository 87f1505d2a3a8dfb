//! Layers of settings, and what they change.

use std::fs;
use std::process::Command;

use pinfold::Plan;
use pinfold::settings::Settings;
use tempfile::TempDir;

use crate::support::{Finish, Running, pinfold};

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

const SIMULATED: &str = "backend = 'sim'\ntopology = 'pack:2 numa:1(memory=1GiB) core:2 pu:1'";

/// What a command says on standard error with one setting: first from a file, then from a variable.
/// Each comes with the origin that it should name.
fn messages(system: &str, words: &str, name: &str, value: &str) -> [(String, String); 2] {
    let variable = format!("PINFOLD_{}", name.to_uppercase());
    let files = [format!("\n{name} = '{value}'"), String::new()];
    let files = files.map(|user| Files::new(system, &user));
    let mut commands = files.each_ref().map(|files| {
        let trace = r#"{"admit": "a", "cpus": 1}"#;
        fs::write(files.0.path().join("trace"), trace).unwrap();
        files.pinfold(words)
    });
    commands[1].env(&variable, value);
    let [by_file, by_variable] = commands.map(|mut command| command.outcome().stderr);
    [
        (by_file, "./pinfold/config.toml:2".to_owned()),
        (by_variable, variable),
    ]
}

#[test]
fn a_job_setting_that_does_not_fit_is_reported_with_its_origin_by_every_command() {
    let commands = [
        "plan --banks",
        "plan --banks --hosts 2 --format json",
        "run --banks --ledger own -- true",
        "exec -- true",
        "pin 100",
        "ledger admit --banks --ledger own",
        "ledger replay --banks trace",
    ];
    for (name, value) in [
        ("reserve", "core:99"),
        ("reserve", "all"),
        ("bind", "l3"),
        ("mem_policy", "bind:7"),
        ("mem_policy", "local:0"),
        ("bank_buffer_size", "1G"),
        ("bank_buffers", "1048576"),
    ] {
        let flag = format!("--{}", name.replace('_', "-"));
        let applies = |words: &&&str| !name.starts_with("bank") || words.contains("--banks");
        for words in commands.iter().filter(applies) {
            for (said, origin) in messages(SIMULATED, words, name, value) {
                assert!(
                    said.contains(name) && said.contains(&format!("set in {origin}")),
                    "{words} with {name} = {value}: {said}"
                );
                assert!(!said.contains(&flag), "{said}");
            }
        }
    }
}

#[test]
fn a_path_or_machine_that_cannot_be_used_is_reported_with_its_origin() {
    let site = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/slurm/slurm.conf");
    let missing = "/dev/null/missing";
    for (system, words, name, value) in [
        ("backend = 'sim'", "topo", "topology", "missing.xml"),
        ("backend = 'sim'", "audit", "topology", "missing.xml"),
        ("", "run --backend sim true", "topology", "missing.xml"),
        ("", "ledger show", "backend", "sim"),
        ("", "ledger admit --cpus 1", "ledger", missing),
        ("", "run --cpus 1 true", "ledger", missing),
        ("", "run true", "ledger", missing),
        (SIMULATED, "run --cgroup true", "cgroup_root", missing),
        (SIMULATED, "plan --srun -n1", "slurm_conf", missing),
        (SIMULATED, "plan --srun -n1", "slurm_conf", site),
        (SIMULATED, "exec --srun -n1 true", "slurm_conf", site),
        (SIMULATED, "plan --srun -n1", "gres_conf", missing),
    ] {
        for (said, origin) in messages(system, words, name, value) {
            let line = format!("\n{name} = {value:?} is set in {origin}\n");
            assert!(said.contains(&line), "{words}: {said}");
        }
    }
}

#[test]
fn an_audit_says_which_setting_keeps_it_from_suggesting_a_fix() {
    let process = Running::start(Command::new("sleep").arg("600"));
    let files = Files::new("", "reserve = 'core:99999'");
    let plan =
        r#"{"version": 1, "tasks": [{"rank": 0, "host": 0, "local_rank": 0, "cpus": "60000"}]}"#;
    fs::write(files.0.path().join("plan.json"), plan).unwrap();
    let words = format!("audit {} --plan plan.json", process.pid());
    let said = files.pinfold(&words).fails(1);
    assert!(
        said.contains("reserve (set in ./pinfold/config.toml:1)"),
        "{said}"
    );
}

#[test]
fn a_setting_that_is_overridden_or_not_at_fault_is_not_cited() {
    let user = "reserve = 'core:0'\nbind = 'core'\nslurm_conf = '/dev/null'";
    let files = Files::new(SIMULATED, user);
    fs::write(files.0.path().join("job.toml"), "bind = 'l3'").unwrap();
    for (flags, start) in [
        ("--reserve core:99", "--reserve: "),
        ("--bind l3", "the machine has no l3"),
        ("--job job.toml", "the machine has no l3"),
        ("--require-one l3", "the machine has no l3"),
        ("--mem-policy bind:7", "the memory policy asks"),
        ("-t missing.xml", "missing.xml"),
        ("--srun -n1 --slurm-conf missing", "missing"),
    ] {
        let said = files.pinfold(&format!("plan {flags}")).outcome().stderr;
        assert!(said.starts_with(&format!("pinfold: {start}")), "{said}");
        assert!(!said.contains("set in"), "{said}");
    }
}

#[test]
fn settings_complete_a_job_and_do_not_make_it_invalid() {
    let files = Files::new(SIMULATED, "bind = 'core'\nmem_policy = 'bind'");
    files.pinfold("plan --millicpus 500").succeeds();
    let table = files.pinfold("plan --node-list 1").succeeds();
    assert!(table.contains("bind:1"), "{table}");
}

#[test]
fn a_value_wider_than_65535_columns_is_shown() {
    let path = format!("/{}", "x".repeat(70_000));
    assert!(
        pinfold(["config", "--ledger", &path])
            .succeeds()
            .contains(&path)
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

#[test]
fn a_key_of_a_job_file_is_cited_with_that_file_unless_a_flag_overrides_it() {
    let files = Files::new(SIMULATED, "");
    let said = |job: &str, flags: &str| {
        fs::write(files.0.path().join("job.toml"), job).unwrap();
        let words = format!("plan --job job.toml{flags}");
        files.pinfold(&words).fails(2)
    };
    let reserve = "reserve = 'core:99'";
    assert!(said(reserve, "").starts_with("pinfold: reserve (set in job.toml): core:99"));
    assert!(said(reserve, " --reserve core:98").starts_with("pinfold: --reserve: core:98"));
    assert!(said(reserve, " --within core:98 --reserve core:0").starts_with("pinfold: --within"));
    let both = said("cores = 1\ncpus = 1", "");
    assert!(
        both.contains("cores (set in job.toml) and cpus (set in job.toml)"),
        "{both}"
    );
}
