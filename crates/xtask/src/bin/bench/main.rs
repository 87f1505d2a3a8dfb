//! Benchmarks of pinfold beside its peers, one module each. `cargo xtask bench` runs them from the
//! root of the repository.

mod cgroup;
mod cluster;
mod controller;
mod discovery;
mod exec;
mod gain;
mod guest;
mod hwloc;
mod ledger;
mod measure;
mod nri;
mod plan;
mod python;
mod solver;

use anyhow::Result;
use clap::Parser;
use clap::builder::PossibleValuesParser;

use measure::Report;

type Benchmark = fn(&mut Report) -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    // One a line.
    ("cgroup", cgroup::run),
    ("cluster", cluster::run),
    ("controller", controller::run),
    ("discovery", discovery::run),
    ("exec", exec::run),
    ("gain", gain::run),
    ("nri", nri::run),
    ("plan", plan::run),
    ("python", python::run),
    ("solver", solver::run),
    ("ledger", ledger::run),
    ("gpus", ledger::run_gpus),
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Args {
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|(name, _)| name)))]
    name: Option<String>,
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut report = Report::new(args.json);
    for (name, benchmark) in BENCHMARKS {
        if args.name.as_ref().is_none_or(|only| only == name) {
            benchmark(&mut report)?;
        }
    }
    report.finish()
}
