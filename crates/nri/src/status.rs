//! What `pinfold-nri status` shows.

use pinfold::picture::{ColourMode, map_text, table_lines};
use pinfold::{JobSpec, Location};

use crate::Node;

impl Node {
    /// The containers that hold CPUs or wait for them, the shared pool, and a map of the machine.
    pub fn status(&self) -> String {
        let holders = self.claims();
        let mut holders: Vec<_> = holders
            .filter_map(|claim| Some((claim, claim.cpuset.as_ref()?)))
            .collect();
        holders.sort_by_key(|(_, cpuset)| cpuset.cpus.first());

        let headings = ["GRANT", "CPUS", "NODES", "MEMORY", "CONTAINER"];
        let mut rows = Vec::new();
        for (number, (claim, cpuset)) in holders.iter().enumerate() {
            let mut name = claim.label.clone();
            let idle = &self.grants.held(&claim.key) - &cpuset.cpus;
            if !idle.is_empty() {
                name += &format!(" (keeps CPUs {idle} idle)");
            }
            if claim.instances.is_empty() {
                name += " (stopped)";
            }
            let memory = claim.request.memory;
            let memory = memory.map_or("-".into(), |size| format!("{size:#}"));
            let (cpus, nodes) = (cpuset.cpus.to_string(), cpuset.nodes.to_string());
            rows.push([number.to_string(), cpus, nodes, memory, name]);
        }
        let mut lines = Vec::from_iter(self.problem.iter().map(|it| format!("warning: {it}\n")));
        match holders.is_empty() {
            true => lines.push("no container holds CPUs".to_owned()),
            false => lines.extend(table_lines(&headings, || &rows)),
        }

        let sharing = self.claims().filter(|claim| claim.cpuset.is_none());
        let sharing: usize = sharing.map(|claim| claim.instances.len()).sum();
        let plural = if sharing == 1 { "" } else { "s" };
        let (pool, reserved) = (self.grants.pool(), self.grants.reserved_online());
        lines.push(format!(
            "\nshared pool: CPUs {pool}, with {sharing} container{plural}"
        ));
        if !reserved.is_empty() {
            lines.push(format!("never granted: CPUs {reserved}"));
        }
        for claim in self.claims().filter(|claim| claim.waits()) {
            let reason = claim.refusal.as_deref().unwrap_or_default();
            lines.push(format!("{} waits on the pool: {reason}", claim.label));
        }

        // `map_text` draws a plan, so plan a job that has one task on the CPUs of each grant.
        let (machine, mut job) = (&self.grants.machine, JobSpec::default());
        let lists = holders.iter().map(|(_, cpuset)| cpuset.cpus.clone());
        job.cpu_list = lists.map(Location::from).collect();
        job.reserve = (!reserved.is_empty()).then(|| reserved.into());
        if let (false, Ok(plan)) = (holders.is_empty(), pinfold::plan(machine, &job)) {
            let map = map_text(&plan.overview(machine), ColourMode::Plain);
            let map = map.replace("RANK", "GRANT").replace(". idle", ". no grant");
            lines.push(format!("\n{}", map.trim_end()));
        }
        lines.join("\n") + "\n"
    }
}
