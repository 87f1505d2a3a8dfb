//! Lays tasks end to end over the sites, for a job that leaves little memory spare.
//!
//! Whole tasks leave a sliver of each site, and the last tasks would have to gather more slivers
//! than they have units. End to end, a task lies only in neighbouring sites.

use std::ops::Range;

use super::problem::Problem;

/// The length of one task.
const TASK: u128 = 1 << 32;

/// The sites of each task, if the tape is long enough. Flows must still confirm them.
pub(super) fn lay(problem: &Problem) -> Option<Vec<Vec<usize>>> {
    let (tree, count) = (&problem.tree, problem.tasks.len());
    let length = |site: usize| {
        let units = (tree.sites[site].units.into(), problem.units.each.into());
        let memory = problem.memory.iter().filter(|memory| !memory.spills);
        let memory = memory.map(|memory| &memory.pools);
        let needs = memory.map(|pools| (pools.within(&pools.supply, site..site + 1), pools.each));
        let needs = needs.chain([units]).filter(|&(_, each)| each > 0);
        let lengths = needs.map(|(room, each)| (u128::from(room) * TASK).div_ceil(each.into()));
        lengths.min().unwrap_or(0)
    };
    let lengths: Vec<u128> = (0..tree.sites.len()).map(length).collect();

    let packages = tree.subtrees.iter();
    let packages = packages.filter(|subtree| subtree.opening.job[0] == 1);
    let mut tasks = Vec::new();
    for package in packages {
        cut(&lengths, package.sites.clone(), count, &mut tasks);
    }
    if tasks.len() < count {
        tasks.clear();
        cut(&lengths, 0..lengths.len(), count, &mut tasks);
    }
    let fits = |sites: &Vec<usize>| sites.len() <= problem.most_sites() as usize;
    (tasks.len() == count && tasks.iter().all(fits)).then_some(tasks)
}

/// Adds `tasks` out of a run of sites, up to `count` in all. While there is length to spare, a task
/// does not begin with the last of a site.
fn cut(lengths: &[u128], sites: Range<usize>, count: usize, tasks: &mut Vec<Vec<usize>>) {
    let total: u128 = lengths[sites.clone()].iter().sum();
    let here = (total / TASK).min((count - tasks.len()) as u128);
    let (end, mut spare) = (tasks.len() + here as usize, total - here * TASK);
    let (mut task, mut lacking) = (Vec::new(), TASK);
    for site in sites {
        let (mut left, mut fresh) = (lengths[site], true);
        while left > 0 && tasks.len() < end {
            if !fresh && left < TASK && left <= spare {
                spare -= left;
                break;
            }
            let taken = left.min(lacking);
            (left, lacking, fresh) = (left - taken, lacking - taken, false);
            task.push(site);
            if lacking == 0 {
                tasks.push(std::mem::take(&mut task));
                lacking = TASK;
            }
        }
    }
}
