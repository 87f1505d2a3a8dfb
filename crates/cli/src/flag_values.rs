//! Lets a struct that derives `clap::Args` receive flags that are built from a table.

use clap::{ArgMatches, Command};

/// The values of all flags that parse to a `T`, in the order in which the flags were given.
///
/// The struct that flattens this adds the flags themselves, with `#[command(args = ...)]`.
pub(crate) struct FlagValues<T>(pub(crate) Vec<T>);

impl<T: Clone + Send + Sync + 'static> clap::Args for FlagValues<T> {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl<T: Clone + Send + Sync + 'static> clap::FromArgMatches for FlagValues<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let values = |id: &clap::Id| matches.try_get_many::<T>(id.as_str()).ok().flatten();
        Ok(Self(
            matches
                .ids()
                .filter_map(values)
                .flatten()
                .cloned()
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|values| *self = values)
    }
}
