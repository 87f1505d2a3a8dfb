//! The settings of this invocation, and `pinfold config`, which shows them.

use std::io::Write;
use std::process::ExitCode;
use std::sync::{LazyLock, OnceLock};

use clap::{Arg, ArgMatches, Command};
use pinfold::settings::{Origin, Setting, Settings, Verbosity};

use crate::error::{Error, Result, note};
use crate::output::Output;

static LOADED: OnceLock<Settings> = OnceLock::new();

/// The files and variables, under `-q` and `-v`. Each other flag is laid over them where it is used.
pub(crate) fn get() -> &'static Settings {
    static DEFAULT: LazyLock<Settings> = LazyLock::new(Settings::default);
    LOADED.get().unwrap_or_else(|| &DEFAULT)
}

/// Says something that a user at this verbosity wants to know.
pub(crate) fn tell(verbosity: Verbosity, message: impl std::fmt::Display) {
    if get().verbosity >= verbosity {
        note(message);
    }
}

#[derive(clap::Args)]
pub(crate) struct VerbosityArgs {
    /// Say only what fails, and what a job does not get
    #[arg(
        short,
        long,
        global = true,
        overrides_with = "verbose",
        help_heading = "Messages"
    )]
    quiet: bool,
    /// Say where each task is placed
    #[arg(short, long, global = true, help_heading = "Messages")]
    verbose: bool,
}

impl VerbosityArgs {
    pub(crate) fn load_settings(&self) -> Result<()> {
        let mut settings = Settings::load().map_err(Error::input)?;
        for (_, word) in [(self.quiet, "quiet"), (self.verbose, "verbose")]
            .into_iter()
            .filter(|&(given, _)| given)
        {
            settings
                .set("verbosity", word, Origin::Flag)
                .map_err(Error::input)?;
        }
        LOADED.get_or_init(|| settings);
        Ok(())
    }
}

const EXAMPLES: &str = "\
Examples:
  pinfold config
  PINFOLD_RESERVE=core:0 pinfold config --bind core
  pinfold config --format toml > ~/.config/pinfold/config.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// How to show them
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Each value and where it came from
    Table,
    /// The same with descriptions, defaults and valid values
    Json,
    /// A settings file with every setting described
    Toml,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let mut settings = get().clone();
        for (name, value) in self.flags.0 {
            settings
                .set(name, &value, Origin::Flag)
                .map_err(Error::input)?;
        }
        let settings = settings.describe();
        match self.format {
            Format::Table => table(&settings, out)?,
            Format::Json => out.json(&settings)?,
            Format::Toml => settings.iter().try_for_each(|setting| toml(setting, out))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn table(settings: &[Setting], out: &mut Output) -> std::io::Result<()> {
    let rows = settings.iter().map(|setting| {
        (
            setting.name,
            setting.value.as_deref().unwrap_or("-"),
            setting.origin.to_string(),
        )
    });
    let rows: Vec<_> = [("SETTING", "VALUE", "FROM".to_owned())]
        .into_iter()
        .chain(rows)
        .collect();
    let (names, values) = rows.iter().fold((0, 0), |(names, values), row| {
        (row.0.len().max(names), row.1.chars().count().max(values))
    });
    rows.iter().try_for_each(|(name, value, origin)| {
        writeln!(out, "{name:names$}  {value:values$}  {origin}")
    })
}

fn toml(
    Setting {
        name,
        description,
        valid,
        value,
        origin,
        ..
    }: &Setting,
    out: &mut Output,
) -> std::io::Result<()> {
    let unset = if *origin == Origin::Default { "# " } else { "" };
    // A JSON string is a TOML string too.
    let value = serde_json::to_string(value.as_deref().unwrap_or_default())?;
    writeln!(
        out,
        "# {description}.\n# Takes {valid}.\n{unset}{name} = {value}\n"
    )
}

/// A flag for each setting, made from their table.
struct Flags(Vec<(&'static str, String)>);

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        let flag = |setting: Setting| {
            let flag = Arg::new(setting.name)
                .long(setting.name.replace('_', "-"))
                .value_name("VALUE");
            flag.help(format!("{} [takes {}]", setting.description, setting.valid))
                .help_heading("Settings")
        };
        command.args(Settings::default().describe().into_iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting: Setting| {
            Some((
                setting.name,
                matches.get_one::<String>(setting.name)?.clone(),
            ))
        };
        Ok(Self(
            Settings::default()
                .describe()
                .into_iter()
                .filter_map(given)
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
