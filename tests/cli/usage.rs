//! What all subcommands have in common.

use crate::support::{Finish, pinfold};

#[test]
fn the_version_goes_to_standard_output() {
    let expected = concat!("pinfold ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(pinfold(["--version"]).succeeds(), expected);
}

#[test]
fn bad_usage_is_status_2() {
    assert!(pinfold(["--frobnicate"]).fails(2).contains("--frobnicate"));
}

pub(crate) fn subcommands() -> Vec<String> {
    let help = pinfold(["--help"]).succeeds();
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    list.take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .map(str::to_owned)
        .collect()
}

/// What is wrong with the `pinfold` commands in a shell script. They are parsed, and never run.
pub(crate) fn rejected_commands(script: &str) -> Vec<String> {
    let ends_a_command = |word: &String| word.starts_with(['|', '&', ';', '<', '>']);
    let mut script = script.replace("\\\n", " ");
    while let Some((before, rest)) = script.split_once("$(") {
        script = format!("{before}$OUTPUT{}", rest.split_once(')').unwrap().1);
    }
    let lines = script.lines();
    let lines = lines.filter(|line| line.split_whitespace().any(|word| word == "pinfold"));
    let mut faults = Vec::new();
    for line in lines {
        let words = shlex::split(line).unwrap_or_else(|| panic!("{line}: a quote is open"));
        for command in words.split(ends_a_command) {
            let args = command.iter().skip_while(|word| *word != "pinfold").skip(1);
            let args: Vec<_> = args.map(String::as_str).collect();
            faults.extend(rejection(&args).map(|why| format!("`{}`: {why}", line.trim())));
        }
    }
    faults
}

/// Appends `--help`, which succeeds only if all flags before it parse.
fn rejection(args: &[&str]) -> Option<String> {
    let own = args.split(|&word| word == "--").next()?;
    if matches!(*own.first()?, "run" | "exec") && own.len() == args.len() {
        return Some("put `--` before the program".into());
    }
    // What the shell would expand is unknown here, and a number fits most flags.
    let own = own
        .iter()
        .map(|&word| if word.contains('$') { "1" } else { word });
    let outcome = pinfold(own.chain(["--help"])).outcome();
    (outcome.status != Some(0)).then_some(outcome.stderr)
}

#[test]
fn a_stale_flag_or_value_in_a_script_is_found() {
    assert_eq!(
        rejected_commands("srun pinfold run -n $(nproc --all) -- ./a --any # note\n"),
        [""; 0]
    );
    for stale in [
        "plan --frobnicate",
        "plan \\\n --bind sky | less",
        "run true",
    ] {
        assert_eq!(
            rejected_commands(&format!("pinfold {stale}")).len(),
            1,
            "{stale}"
        );
    }
}

#[test]
fn every_command_has_examples_that_parse() {
    let names = subcommands();
    assert!(names.contains(&"run".into()), "{names:?}");
    for name in names.iter().map(String::as_str).chain(["help"]) {
        let asked = if name == "help" {
            vec!["--help"]
        } else {
            vec![name, "--help"]
        };
        let help = pinfold(&asked).succeeds();
        let (_, examples) = (help.split_once("\nExamples:\n"))
            .unwrap_or_else(|| panic!("pinfold {asked:?} has no examples"));
        // A description may follow an example, after several spaces.
        let examples = examples.lines().take_while(|line| !line.is_empty());
        let examples: Vec<_> = examples
            .filter_map(|line| line.trim().split("  ").next())
            .collect();
        assert_eq!(rejected_commands(&examples.join("\n")), [""; 0]);
    }
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = pinfold(["completions", shell]).succeeds();
        assert!(
            script.contains("audit") && script.contains("mem-policy"),
            "{shell}"
        );
        assert!(!script.contains("watchdog"), "{shell}");
    }
}
