//! Reads mpirun's flags, in today's spellings and those of Open MPI 1 to 4.

use pinfold_placement::{ClusterError, Host};
use pinfold_topo_model::Level;

use super::rankfile::{Rankfile, ranges};
use super::{MAPPINGS, MapBy, Mpirun, OBJECTS, RANKINGS};
use crate::FlagError;
use crate::command_line::{self, MPI_COMMANDS, ReadFile, Value};

/// Each shorthand, the flag that it stands for, and that flag's value. `{}` is the shorthand's own
/// value.
const SHORTHANDS: [(&str, &str, &str); 21] = [
    ("N", "map-by", "ppr:{}:node"),
    ("npernode", "map-by", "ppr:{}:node"),
    ("npersocket", "map-by", "ppr:{}:package"),
    ("pernode", "map-by", "ppr:1:node"),
    ("ppr", "map-by", "ppr:{}"),
    ("bycore", "map-by", "core"),
    ("bynode", "map-by", "node"),
    ("byslot", "map-by", "slot"),
    ("bysocket", "map-by", "package"),
    ("cpu-set", "map-by", "pe-list={}"),
    ("cpu-list", "map-by", "pe-list={}"),
    ("cpus-per-proc", "map-by", ":pe={}"),
    ("cpus-per-rank", "map-by", ":pe={}"),
    ("oversubscribe", "map-by", ":oversubscribe"),
    ("nooversubscribe", "map-by", ":nooversubscribe"),
    ("rankfile", "map-by", "rankfile:file={}"),
    ("rf", "map-by", "rankfile:file={}"),
    ("bind-to-core", "bind-to", "core"),
    ("bind-to-socket", "bind-to", "package"),
    ("bind-to-none", "bind-to", "none"),
    ("H", "host", "{}"),
];
/// The flags that [`Mpirun::read_flag`] reads.
const PLACING: &str = "n np c map-by bind-to rank-by host hostfile machinefile default-hostfile";
const UNSUPPORTED: &str =
    "app nolocal add-host add-hostfile cartofile cf am amca tune max-vm-size slot-list";
/// Flags that do not affect placement.
const IGNORED: &str = "allow-run-as-root continuous d debug debug-daemons debug-daemons-file debug-devel \
    disable-recovery display-allocation display-devel-allocation display-devel-map display-map display-topo \
    do-not-launch do-not-resolve enable-recovery fwd-mpirun-port get-stack-traces index-argv-by-rank \
    leave-session-attached merge-stderr-to-stdout noprefix novm output-proctable preload-binary q quiet \
    report-bindings report-child-jobs-separately report-state-on-timeout s set-cwd-to-session-dir show-progress \
    tag-output timestamp-output v verbose xml";
const IGNORED_WITH_VALUE: &str = "display forward-signals launch-agent max-restarts memory-alloc-kinds output \
    output-directory output-filename path personality prefix preload-files pset report-events report-pid report-uri \
    runtime-options stdin stream-buffering timeout tmpdir wd wdir x xml-file xterm";
/// Flags that take the name and the value of an MCA parameter.
const PARAMETER_FLAGS: &str = "mca gmca prtemca pmixmca gpmixmca omca gomca";
/// The prefixes of the MCA parameters that affect placement.
const PLACING_PARAMETERS: &str = "rmaps hwloc ras_ orte_default_ prte_default_ orte_rankfile orte_set_default_slots \
    prte_set_default_slots opal_paffinity mpi_paffinity";

/// What may follow the mapping in `--map-by MAPPING:QUALIFIER`.
const QUALIFIERS: &str =
    "pe span oversubscribe nooversubscribe hwtcpus corecpus ordered file inherit noinherit nolocal";

fn has_word(table: &str, name: &str) -> bool {
    table.split_whitespace().any(|entry| entry == name)
}

impl Mpirun {
    pub(crate) fn parse(line: &str, read: ReadFile) -> Result<Self, FlagError> {
        let (mut assignments, words) = command_line::split(line, &MPI_COMMANDS)?;
        if let Some(assignment) = assignments.pop() {
            return Err(FlagError::Unsupported(assignment));
        }
        let mut words = words.iter().map(String::as_str);
        let mut mpirun = Self::default();
        while let Some(word) = command_line::next_flag(&mut words)? {
            let (flag, mut attached) = split_attached(word);
            let name = flag.trim_start_matches('-');
            let mut value = || {
                let text = attached
                    .take()
                    .or_else(|| words.next())
                    .ok_or_else(|| FlagError::NoValue(flag.to_owned()))?;
                Ok::<_, FlagError>(Value { flag, text })
            };
            if let Some(&(_, meaning, template)) = SHORTHANDS.iter().find(|it| it.0 == name) {
                let text = if template.contains("{}") {
                    template.replace("{}", value()?.text)
                } else {
                    template.to_owned()
                };
                mpirun.read_flag(meaning, Value { flag, text: &text }, read)?;
            } else if has_word(PLACING, name) {
                mpirun.read_flag(name, value()?, read)?;
            } else if name == "use-hwthread-cpus" {
                (mpirun.thread_cpus, mpirun.thread_slots) = (true, true);
            } else if has_word(PARAMETER_FLAGS, name) {
                let (parameter, _) = (value()?, value()?);
                if PLACING_PARAMETERS
                    .split_whitespace()
                    .any(|start| parameter.text.starts_with(start))
                {
                    return Err(parameter.unsupported());
                }
            } else if has_word(IGNORED_WITH_VALUE, name) {
                value()?;
            } else if has_word(UNSUPPORTED, name) {
                return Err(FlagError::Unsupported(flag.to_owned()));
            } else if !has_word(IGNORED, name) {
                return Err(FlagError::Unknown(flag.to_owned()));
            }
        }
        if mpirun.thread_slots {
            mpirun.bind_to.get_or_insert(Some(Level::Thread));
        }
        if matches!(mpirun.map_by, Some(MapBy::Sequence)) && mpirun.sequence.is_empty() {
            return Err(FlagError::Conflict(
                "--map-by seq needs hosts from file=PATH, --hostfile or --host",
            ));
        }
        Ok(mpirun)
    }

    fn read_flag(&mut self, name: &str, value: Value, read: ReadFile) -> Result<(), FlagError> {
        match name {
            "map-by" => self.read_map_by(value, read)?,
            "bind-to" => self.read_bind_to(value)?,
            "rank-by" => {
                let rank_by = by_prefix(value, RANKINGS);
                self.rank_by = Some(rank_by.ok_or(value.is_not("slot, node, fill or span"))?);
            }
            "host" => {
                let mut hosts = Host::parse_list(value.text)
                    .map_err(|_| value.is_not("a list of hosts such as a:4,b:4"))?;
                self.sequence
                    .extend(hosts.iter().map(|host| host.name.clone()));
                hosts
                    .iter_mut()
                    .for_each(|host| _ = host.slots.get_or_insert(1));
                self.hosts = Host::merge([std::mem::take(&mut self.hosts), hosts].concat());
            }
            "hostfile" | "machinefile" | "default-hostfile" => {
                if !self.hosts.is_empty() {
                    return Err(FlagError::Unsupported(
                        "a hostfile beside other hosts".to_owned(),
                    ));
                }
                self.hosts = value.file(read, Host::parse_file)?;
                if self.sequence.is_empty() {
                    self.sequence = value.file(read, sequence)?;
                }
            }
            // Zero ranks means as many as fit.
            _ => self.tasks = Some(value.number()?).filter(|&tasks| tasks > 0),
        }
        Ok(())
    }

    fn read_map_by(&mut self, value: Value, read: ReadFile) -> Result<(), FlagError> {
        let mut parts = value.text.split(':').map(|part| value.part(part));
        let directive = parts.next().unwrap_or(value);
        let keyword = directive.keyword();
        let mut map_by = mapping(value, directive, &mut parts)?;
        for part in parts {
            let (name, argument) = part.text.split_once('=').unwrap_or((part.text, ""));
            match complete(part.part(name), QUALIFIERS) {
                Some("pe") => self.cpus_per_rank = Some(part.part(argument).positive()?),
                Some("span") => self.span = true,
                Some("oversubscribe") => self.oversubscribe = true,
                Some("nooversubscribe") => self.oversubscribe = false,
                Some("hwtcpus") => self.thread_cpus = true,
                Some("corecpus") => self.thread_cpus = false,
                Some("ordered") => self.ordered = true,
                Some("file") if keyword == "rankfile" => {
                    map_by = Some(MapBy::Rankfile(
                        part.part(argument).file(read, Rankfile::parse)?,
                    ))
                }
                Some("file") if matches!(map_by, Some(MapBy::Sequence)) => {
                    self.sequence = part.part(argument).file(read, sequence)?
                }
                Some("inherit" | "noinherit") => {}
                Some("nolocal") => return Err(part.unsupported()),
                _ => {
                    return Err(part.is_not(
                        "a qualifier of this mapping, such as PE=N, SPAN, OVERSUBSCRIBE or HWTCPUS",
                    ));
                }
            }
        }
        match map_by {
            None if keyword == "rankfile" => Err(value.is_not("like rankfile:file=PATH")),
            None => Ok(()),
            Some(_) if self.map_by.is_some() => {
                Err(FlagError::Conflict("the flags name two mappings"))
            }
            Some(_) => {
                self.map_by = map_by;
                Ok(())
            }
        }
    }

    fn read_bind_to(&mut self, value: Value) -> Result<(), FlagError> {
        let mut parts = value.text.split([':', ',']).map(|part| value.part(part));
        let target = parts.next().unwrap_or(value);
        let bind_to = (target.keyword() != "none").then(|| level(target));
        if self.bind_to.replace(bind_to.transpose()?).is_some() {
            return Err(FlagError::Conflict("the flags name two bindings"));
        }
        for part in parts {
            match complete(part, "overload-allowed no-overload if-supported report") {
                Some("overload-allowed") => self.overload = true,
                Some("no-overload") => self.overload = false,
                Some("if-supported") => self.if_supported = true,
                Some(_) => {}
                None => return Err(part.is_not("overload-allowed or if-supported")),
            }
        }
        Ok(())
    }
}

/// The mapping that `directive`, the first part of `--map-by`'s `value`, names. `ppr` takes the
/// next two `parts`. `None` for `:PE=2`, which names none, and for `rankfile`, whose file follows.
fn mapping<'a>(
    value: Value,
    directive: Value,
    parts: &mut impl Iterator<Item = Value<'a>>,
) -> Result<Option<MapBy>, FlagError> {
    let keyword = directive.keyword();
    Ok(Some(if let Some(list) = keyword.strip_prefix("pe-list=") {
        MapBy::PeList(ranges(list).ok_or(directive.is_not("a list of CPUs such as pe-list=0,2,4"))?)
    } else if keyword == "ppr" {
        let arguments = parts.next().zip(parts.next());
        let (ranks, object) = arguments.ok_or(value.is_not("like ppr:2:package"))?;
        let level = (object.keyword() != "node").then(|| level(object));
        let level = level.transpose()?;
        MapBy::Ppr(ranks.positive()?, level)
    } else if keyword.is_empty() || keyword == "rankfile" {
        return Ok(None);
    } else if let Some(map_by) = by_prefix(directive, MAPPINGS) {
        map_by
    } else {
        MapBy::Object(level(directive)?)
    }))
}

/// Splits `--np=4` and `-n4`.
fn split_attached(word: &str) -> (&str, Option<&str>) {
    match (
        word.split_once('='),
        word.find(|letter: char| letter.is_ascii_digit()),
    ) {
        (Some((flag, value)), _) => (flag, Some(value)),
        (None, Some(digit)) if has_word("-n -np -N -c", &word[..digit]) => {
            (&word[..digit], Some(&word[digit..]))
        }
        _ => (word, None),
    }
}

/// Looks a keyword up in a table. It may be in any letter case, and be abbreviated to two letters
/// or more if only one keyword starts with them.
fn by_prefix<'a, T>(value: Value, table: impl IntoIterator<Item = (&'a str, T)>) -> Option<T> {
    let keyword = value.keyword();
    let mut fitting = (table.into_iter()).filter(|(name, _)| name.starts_with(&keyword));
    let (_, choice) = fitting.next()?;
    (keyword.len() > 1 && fitting.next().is_none()).then_some(choice)
}

/// The one of these `keywords` that the value is, or abbreviates.
fn complete(value: Value, keywords: &'static str) -> Option<&'static str> {
    by_prefix(value, keywords.split(' ').map(|keyword| (keyword, keyword)))
}

fn level(value: Value) -> Result<Level, FlagError> {
    by_prefix(value, OBJECTS).ok_or_else(|| {
        value.is_not(
            "known here; objects are hwthread, core, l1cache, l2cache, l3cache, numa and package",
        )
    })
}

/// The host on each line of a file for `--map-by seq`.
fn sequence(text: &str) -> Result<Vec<String>, ClusterError> {
    // In this file a number after the host names CPUs, and not slots as in a hostfile.
    let has_cpus = |word: &str| word.starts_with(|c: char| c.is_ascii_digit());
    let mut names = Vec::new();
    for line in text.lines() {
        let content = line.split('#').next().unwrap_or_default();
        if content.split_whitespace().nth(1).is_some_and(has_cpus) {
            return Err(ClusterError::Malformed {
                text: line.to_owned(),
                expected: "a host alone; a rankfile gives ranks their CPUs",
            });
        }
        names.extend(Host::parse_file(line)?.into_iter().map(|host| host.name));
    }
    Ok(names)
}
