//! The short form of a command's help.

use clap::builder::Resettable;
use clap::{Arg, Command};

pub(crate) trait ShortHelp {
    /// Makes `-h` list only the flags with these long names, in this order and without headings.
    /// Call it after `after_help`.
    fn short_help(self, common: &[&str]) -> Self;
}

impl ShortHelp for Command {
    fn short_help(self, common: &[&str]) -> Self {
        let position = |flag: &Arg| {
            common
                .iter()
                .position(|&name| flag.get_long() == Some(name))
        };
        debug_assert_eq!(
            self.get_arguments().filter_map(position).count(),
            common.len()
        );
        // clap uses the same headings for `-h` and `--help`, so they are only removed for `-h`.
        // This also spares `exec` from rebuilding its flags at each start.
        if !has_short_help_flag() {
            return self;
        }
        let examples = self.get_after_help().unwrap_or_default();
        let footer = format!("These are the common options. --help lists them all.\n\n{examples}");
        self.after_help(footer)
            .mut_args(|flag| match position(&flag) {
                Some(index) => flag.help_heading(Resettable::Reset).display_order(index),
                None if flag.is_positional() => flag,
                None => flag.hide_short_help(true),
            })
    }
}

/// Whether the command line has `-h`, alone or as in `-vh`.
fn has_short_help_flag() -> bool {
    let mut words = std::env::args_os().take_while(|word| word != "--");
    words.any(|word| match word.as_encoded_bytes() {
        [b'-', letters @ ..] => {
            letters.contains(&b'h') && letters.iter().all(u8::is_ascii_lowercase)
        }
        _ => false,
    })
}
