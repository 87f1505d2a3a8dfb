//! The commands in README.md and docs/ are true. Their Rust runs as xtask's doctests, and their C
//! under `cargo xtask c test`.

mod page;
mod transcript;

use crate::usage::rejected_commands;
use page::Page;

/// `rust`, `c` and `console` blocks are run, `sh` blocks are parsed, and the rest are no commands.
const LANGUAGES: [&str; 13] = [
    "rust",
    "rust,no_run",
    "rust,test_harness",
    "c",
    "console",
    "sh",
    // crates/python/tests/test_manual.py runs these two.
    "python",
    "pycon",
    "text",
    "toml",
    "json",
    "yaml",
    "xml",
];

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn no_block_escapes_the_tests() {
    let mut faults = Vec::new();
    for page in Page::all() {
        for block in page.blocks() {
            if !LANGUAGES.contains(&&*block.language) {
                faults.push(format!("{}: mark it as one of {LANGUAGES:?}", block.place));
            } else if block.text.starts_with("$ ") != (block.language == "console") {
                faults.push(format!(
                    "{}: console blocks, and no others, start with `$ `",
                    block.place
                ));
            }
        }
    }
    assert_none(&faults);
}

#[test]
fn console_blocks_show_what_their_commands_print() {
    let update = std::env::var_os("UPDATE_DOCS").is_some();
    let mut faults = Vec::new();
    for page in Page::all() {
        let shell = transcript::Shell::new();
        let mut edits = Vec::new();
        for block in page.blocks().filter(|block| block.language == "console") {
            let actual = shell.replay(&block.text);
            if actual != block.text {
                faults.push(format!(
                    "{} is not what the commands print (UPDATE_DOCS=1 rewrites it):\n{actual}",
                    block.place
                ));
                edits.push((block, actual));
            }
        }
        if update && !edits.is_empty() {
            page.rewrite(&edits);
        }
    }
    assert_none(&faults);
}

#[test]
fn commands_that_cannot_run_here_have_flags_that_exist() {
    let mut faults = Vec::new();
    for page in Page::all() {
        for block in page.blocks().filter(|block| block.language == "sh") {
            let rejected = rejected_commands(&block.text).into_iter();
            faults.extend(rejected.map(|fault| format!("{}: {fault}", block.place)));
        }
    }
    assert_none(&faults);
}
