//! The flags that stand for a job's keys in the library's messages.

use pinfold::job::{JobChange, KeyValue, Term};

pub(crate) fn spell(term: Term<'_>) -> Option<String> {
    match term {
        Term::Key(key) => Some(flag(key)),
        Term::Changes(changes) => Some(Vec::from_iter(changes.iter().map(with_value)).join(" ")),
        Term::OpenMpPinning => Some("--openmp".to_owned()),
        _ => None,
    }
}

fn flag(key: &str) -> String {
    let name = match key.split_once('.') {
        Some((table, "budget")) => table.to_owned(),
        Some((table, key)) => format!("{}-{key}", table.trim_end_matches('s')),
        None if key == "roles" => "role".to_owned(),
        None => key.to_owned(),
    };
    format!("--{}", name.replace('_', "-"))
}

fn with_value(change: &JobChange) -> String {
    let flag = flag(change.key.as_str());
    match &change.value {
        KeyValue::Switch(_) => flag,
        KeyValue::Count(count) => format!("{flag} {count}"),
        KeyValue::Text(text) => format!("{flag} {text}"),
    }
}

#[test]
fn every_key_of_a_job_is_spelt_as_a_flag_of_plan() {
    use clap::CommandFactory;

    let mut command = crate::Cli::command();
    command.build();
    let plan = command.find_subcommand("plan").unwrap();
    let flags = plan.get_arguments().filter_map(clap::Arg::get_long);
    let flags: Vec<String> = flags.map(|name| format!("--{name}")).collect();

    let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/schemas/job.json");
    let schema: serde_json::Value = std::fs::read_to_string(schema).unwrap().parse().unwrap();
    let tables = [
        ("", &schema),
        ("arenas.", &schema["$defs"]["ArenaSpec"]),
        ("banks.", &schema["$defs"]["BankSpec"]),
    ];
    let keys = tables.into_iter().flat_map(|(prefix, table)| {
        let keys = table["properties"].as_object().unwrap().keys();
        let keys = keys.filter(|key| !key.contains('-'));
        keys.map(move |key| format!("{prefix}{key}"))
    });
    let without: Vec<String> = keys.filter(|key| !flags.contains(&flag(key))).collect();
    assert_eq!(without, ["gpu_list", "host_lists", "task_gpus", "version"]);
}
