//! `pinfold config`: shows the settings.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Arg;
use pinfold::settings::{Origin, Setting, Settings};

use crate::error::{Error, Result};
use crate::flag_values::FlagValues;
use crate::output::Output;
use crate::settings;

const EXAMPLES: &str = "\
Examples:
  pinfold config
  PINFOLD_RESERVE=core:0 pinfold config --bind core
  pinfold config --format toml > new-config.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args = Settings::default().describe().into_iter().map(flag))]
pub(crate) struct Args {
    /// The output format
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    flags: FlagValues<(&'static str, String)>,
}

/// The flag for a setting. It parses to the setting's name and the value.
fn flag(setting: Setting) -> Arg {
    Arg::new(setting.name)
        .long(setting.name.replace('_', "-"))
        .value_name("VALUE")
        .value_parser(move |text: &str| Ok::<_, String>((setting.name, text.to_owned())))
        .help(format!("{} [takes {}]", setting.description, setting.valid))
        .help_heading("Settings")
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
        let mut settings = settings::get().clone();
        for (name, value) in self.flags.0 {
            (settings.set(name, &value, Origin::Flag)).map_err(Error::input)?;
        }
        let settings = settings.describe();
        let row = |setting: &Setting| {
            let value = setting.value.clone().unwrap_or("-".to_owned());
            [setting.name.to_owned(), value, setting.origin.to_string()]
        };
        match self.format {
            Format::Table => {
                out.table(["SETTING", "VALUE", "FROM"], || settings.iter().map(row))?
            }
            Format::Json => out.json(&settings)?,
            Format::Toml => settings.iter().try_for_each(|setting| toml(setting, out))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn toml(setting: &Setting, out: &mut Output) -> io::Result<()> {
    writeln!(
        out,
        "# {}.\n# Takes {}.",
        setting.description, setting.valid
    )?;
    if setting.origin == Origin::Default {
        write!(out, "# ")?;
    }
    // A JSON string is a TOML string too.
    let value = serde_json::to_string(setting.value.as_deref().unwrap_or_default())?;
    writeln!(out, "{} = {value}\n", setting.name)
}
