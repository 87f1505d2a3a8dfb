//! Splits srun's words into flags and values, as `getopt_long` does.

use crate::FlagError;
use crate::command_line::next_flag;

/// The flags that affect placement. In these three tables, a letter before `/` is the short form. A
/// trailing `=` marks a flag that needs a value, and `?` one that may have a value attached.
const PLACING: &str = "n/ntasks= N/nodes= c/cpus-per-task= w/nodelist= F/nodefile= x/exclude= r/relative= \
    ntasks-per-node= tasks-per-node= ntasks-per-socket= ntasks-per-core= threads-per-core= hint= m/distribution= \
    cpu-bind= cpu_bind= mem-bind= mem_bind= S/core-spec= thread-spec= exact exclusive? O/overcommit \
    G/gpus= gpus-per-node= gres= gres-flags= gpus-per-task= gpu-bind= cpus-per-gpu= ntasks-per-gpu= tres-bind= tres-per-task= \
    p/partition= C/constraint=";
const UNSUPPORTED: &str = "accel-bind= B/extra-node-info= sockets-per-node= cores-per-socket= mincpus= \
    gpus-per-socket= het-group= multi-prog \
    spread-job use-min-nodes segment= consolidate-segments spread-segments Z/no-allocate";
const IGNORED: &str = "A/account= acctg-freq= bb= bbf= bcast? bcast-exclude= b/begin= D/chdir= \
    cluster-constraint= M/clusters= comment= compress? container= container-id= container-image= \
    container-mounts= container-workdir= container-name= container-env= container-mount-home \
    no-container-mount-home container-remap-root container-writable contiguous cpu-freq= deadline= delay-boot= \
    d/dependency= X/disable-status environment= epilog= e/error= export= gid= gpu-freq= H/hold I/immediate? i/input= J/job-name= \
    jobid= K/kill-on-bad-exit? l/label L/licenses= mail-type= mail-user= mcs-label= mem= mem-per-cpu= mem-per-gpu= \
    mpi= msg-timeout= network= nice? k/no-kill? oom-kill-step? open-mode= o/output= overlap s/oversubscribe \
    power= prefer= E/preserve-env priority= profile= prolog= propagate? pty? q/qos= Q/quiet \
    quit-on-interrupt reboot reservation= resv-ports? send-libs? signal= slurmd-debug= switches= task-epilog= \
    task-prolog= test-only T/threads= t/time= time-min= tmp= uenv= uid= u/unbuffered v/verbose view= W/wait= wait-for-children \
    wckey= whole x11? async container-type= extra= ignore-signals= mem-update= parsable stepmgr treewidth=";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Places,
    Unsupported,
    None,
}

#[derive(Clone, Copy)]
struct Flag {
    short: Option<char>,
    long: &'static str,
    needs_value: bool,
    takes_value: bool,
    effect: Effect,
}

fn known() -> impl Iterator<Item = Flag> + Clone {
    let tables = [
        (PLACING, Effect::Places),
        (UNSUPPORTED, Effect::Unsupported),
        (IGNORED, Effect::None),
    ];
    tables.into_iter().flat_map(|(table, effect)| {
        table.split_whitespace().map(move |entry| {
            let (short, long) = entry.split_once('/').unwrap_or(("", entry));
            Flag {
                short: short.chars().next(),
                long: long.trim_end_matches(['=', '?']),
                needs_value: long.ends_with('='),
                takes_value: long.ends_with(['=', '?']),
                effect,
            }
        })
    })
}

/// A long flag may be abbreviated, if only one flag starts that way.
fn by_long_name(name: &str) -> Result<Flag, FlagError> {
    if let Some(flag) = known().find(|flag| flag.long == name) {
        return Ok(flag);
    }
    let mut fitting = known().filter(|flag| flag.long.starts_with(name));
    match (fitting.next(), fitting.next()) {
        (Some(flag), None) => Ok(flag),
        (Some(one), Some(other)) => Err(FlagError::Ambiguous {
            flag: format!("--{name}"),
            one: one.long,
            other: other.long,
        }),
        (None, _) => Err(FlagError::Unknown(format!("--{name}"))),
    }
}

/// The flags of one word, such as `--ntasks=4` or `-lun4`, each with the value attached to it.
fn flags_in(word: &str) -> Result<Vec<(Flag, Option<&str>)>, FlagError> {
    if let Some(long) = word.strip_prefix("--") {
        let (name, attached) = long.split_once('=').unzip();
        return Ok(vec![(by_long_name(name.unwrap_or(long))?, attached)]);
    }
    let (mut flags, mut letters) = (Vec::new(), word[1..].chars());
    while let Some(letter) = letters.next() {
        let flag = known().find(|flag| flag.short == Some(letter));
        let flag = flag.ok_or_else(|| FlagError::Unknown(format!("-{letter}")))?;
        let attached = Some(letters.as_str()).filter(|rest| flag.takes_value && !rest.is_empty());
        flags.push((flag, attached));
        if flag.takes_value {
            break;
        }
    }
    Ok(flags)
}

/// The flags before the program that affect placement, by their long names, with their values.
pub(super) fn placing_flags(words: &[String]) -> Result<Vec<(&'static str, &str)>, FlagError> {
    let mut found = Vec::new();
    let mut words = words.iter().map(String::as_str);
    while let Some(word) = next_flag(&mut words)? {
        for (flag, attached) in flags_in(word)? {
            let name = || format!("--{}", flag.long);
            let value = match attached {
                Some(value) if !flag.takes_value => {
                    return Err(FlagError::BadValue {
                        flag: name(),
                        value: value.to_owned(),
                        expected: "wanted, as the flag takes no value",
                    });
                }
                Some(value) => value,
                None if flag.needs_value => {
                    words.next().ok_or_else(|| FlagError::NoValue(name()))?
                }
                None => "",
            };
            match flag.effect {
                Effect::Places => found.push((flag.long, value)),
                Effect::Unsupported => return Err(FlagError::Unsupported(name())),
                Effect::None => {}
            }
        }
    }
    Ok(found)
}
