//! A first answer for [`super::multi_site_search`], for jobs that need nearly all the memory.
//!
//! It follows McNaughton's wrap-around rule: lay the sites end to end, and cut that line into tasks
//! of equal length. Each task then lies in neighbouring sites. Filling sites with unsplit tasks
//! instead would leave a little memory in each, and the last tasks might need more sites than they
//! have units.

use std::ops::Range;

use super::problem::Problem;

/// The length of one task, in fixed point. A site with the units and memory for 1.5 tasks is 1.5
/// times as long.
const TASK_LENGTH: u128 = 1 << 32;

/// The sites of each task, if the line is long enough. It tries each package separately first.
/// Lengths are rounded up, so the caller must confirm the result with flows.
pub(super) fn sites_by_task(problem: &Problem) -> Option<Vec<Vec<usize>>> {
    let (tree, count) = (&problem.tree, problem.tasks.len());
    let length = |site: usize| {
        let units = (tree.sites[site].units.into(), problem.units.per_task.into());
        let memory = problem.memory.iter().filter(|memory| !memory.spills);
        let memory = memory.map(|memory| &memory.supply);
        let needs = memory.map(|supply| (supply.capacity_of(site..site + 1), supply.per_task));
        let needs = needs.chain([units]).filter(|&(_, per_task)| per_task > 0);
        let lengths = needs
            .map(|(room, per_task)| (u128::from(room) * TASK_LENGTH).div_ceil(per_task.into()));
        lengths.min().unwrap_or(0)
    };
    let lengths: Vec<u128> = (0..tree.sites.len()).map(length).collect();

    let packages = tree.subtrees.iter();
    let packages = packages.filter(|subtree| subtree.fixed_cost.job_span[0] == 1);
    let mut tasks = Vec::new();
    for package in packages {
        cut(&lengths, package.sites.clone(), count, &mut tasks);
    }
    if tasks.len() < count {
        tasks.clear();
        cut(&lengths, 0..lengths.len(), count, &mut tasks);
    }
    let fits = |sites: &Vec<usize>| sites.len() <= problem.max_sites() as usize;
    (tasks.len() == count && tasks.iter().all(fits)).then_some(tasks)
}

/// Cuts a range of sites into tasks and appends them to `tasks`, until that has `count`. If the
/// rest of a site is too short for a task, it is left unused as long as the range has that much to
/// spare. The next task then starts in a fresh site.
fn cut(lengths: &[u128], sites: Range<usize>, count: usize, tasks: &mut Vec<Vec<usize>>) {
    let total: u128 = lengths[sites.clone()].iter().sum();
    let here = (total / TASK_LENGTH).min((count - tasks.len()) as u128);
    let (end, mut spare) = (tasks.len() + here as usize, total - here * TASK_LENGTH);
    let (mut task, mut lacking) = (Vec::new(), TASK_LENGTH);
    for site in sites {
        let (mut left, mut fresh) = (lengths[site], true);
        while left > 0 && tasks.len() < end {
            if !fresh && left < TASK_LENGTH && left <= spare {
                spare -= left;
                break;
            }
            let taken = left.min(lacking);
            (left, lacking, fresh) = (left - taken, lacking - taken, false);
            task.push(site);
            if lacking == 0 {
                tasks.push(std::mem::take(&mut task));
                lacking = TASK_LENGTH;
            }
        }
    }
}
