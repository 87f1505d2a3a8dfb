//! The agent of one node, on tokio: exclusive and shared jobs, preemption, accounting and a restart.
//! On Linux it needs two CPUs, and root or a delegated cgroup.
//!
//! ```sh
//! PINFOLD_BACKEND=sim PINFOLD_TOPOLOGY='pack:2 core:4 pu:1' cargo run --example agent
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use pinfold::cgroup::{Hierarchy, Job, Leftovers, Limits, Step};
use pinfold::{
    Backend, ByteSize, Child, Devices, JobSpec, Ledger, Place, Placement, Signal, Topology,
};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe::Receiver;
use tokio::time::{sleep, timeout};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USER: &str = "agent";
const GRACE: Duration = Duration::from_secs(5);

/// The state that survives a restart. A new agent reads everything else from the cgroups.
#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    ledger: Ledger,
    priorities: BTreeMap<String, u32>,
}

struct Agent<'a> {
    backend: Arc<dyn Backend>,
    machine: Topology,
    hierarchy: Hierarchy,
    file: PathBuf,
    state: State,
    jobs: BTreeMap<String, (Job, Vec<Step>)>,
    /// The tasks of the jobs that this agent has started.
    children: BTreeMap<String, Vec<Child>>,
    log: &'a mut dyn Write,
}

impl<'a> Agent<'a> {
    /// Takes over from the agent that last wrote `file`, at whatever point that agent was killed.
    async fn open(backend: Arc<dyn Backend>, file: &Path, log: &'a mut dyn Write) -> Result<Self> {
        let mut agent = Self {
            machine: backend.topology(Devices::Read)?,
            hierarchy: Hierarchy::find(backend.clone())?,
            backend,
            file: file.to_owned(),
            state: match fs::exists(file)? {
                true => serde_json::from_slice(&fs::read(file)?)?,
                false => State::default(),
            },
            jobs: BTreeMap::new(),
            children: BTreeMap::new(),
            log,
        };
        for found in agent.hierarchy.jobs()? {
            if found.user == USER {
                let job = agent.hierarchy.adopt(USER, &found.name)?;
                let steps = job.adopt_steps()?;
                writeln!(
                    agent.log,
                    "{}: adopted on CPUs {}",
                    found.name,
                    job.granted()?.cpus
                )?;
                // The last agent may have moved it, and died before it stored that.
                if let Some(grant) = agent.state.ledger.grant(&found.name) {
                    job.apply(&agent.machine, grant, grant)?;
                }
                agent.jobs.insert(found.name, (job, steps));
            }
        }
        agent.release_ended().await?;
        Ok(agent)
    }

    /// Accounts for the jobs that have ended by themselves, and frees what they held.
    async fn release_ended(&mut self) -> Result {
        for name in Vec::from_iter(self.state.priorities.keys().cloned()) {
            let job = self.jobs.get(&name);
            if !job.map_or(Ok(false), |(job, _)| job.has_processes())? {
                self.stop(&name).await?;
            }
        }
        Ok(())
    }

    /// Runs a job. To make room it stops jobs of lower priority, the lowest first.
    async fn start(&mut self, name: &str, priority: u32, job: JobSpec) -> Result {
        self.release_ended().await?;
        if self.jobs.contains_key(name) {
            return Err(format!("{name} is running already").into());
        }
        let mut lower = Vec::from_iter(self.state.priorities.clone());
        lower.retain(|&(_, other)| other < priority);
        lower.sort_by_key(|&(_, other)| other);
        let candidates = lower.iter().map(|(name, _)| name);
        let Some(victims) = self.state.ledger.victims(&self.machine, &job, candidates) else {
            let availability = self.state.ledger.availability(&self.machine, &job);
            return Ok(writeln!(self.log, "{name}: no room ({availability:?})")?);
        };
        for victim in victims {
            writeln!(self.log, "{victim}: preempted by {name}")?;
            self.stop(&victim).await?;
        }
        self.state.ledger.admit(&self.machine, name, &job)?;
        self.state.priorities.insert(name.to_owned(), priority);
        if let Err(error) = self.commit().and_then(|()| self.launch(name)) {
            self.stop(name).await?;
            return Err(error);
        }
        Ok(())
    }

    fn launch(&mut self, name: &str) -> Result {
        let grant = self
            .state
            .ledger
            .grant(name)
            .ok_or("the job has no grant")?;
        let (machine, plan) = (&self.machine, &grant.plan);
        let job = self
            .hierarchy
            .start_job(USER, name, &Limits::of(machine, grant))?;
        let step = job.start_step("main", &Limits::covering(machine, plan, &plan.tasks))?;
        for task in &plan.tasks {
            let limits = Limits::covering(machine, plan, [task]);
            let group = step.add_task(&task.rank.to_string(), &limits)?;
            let mut command = Command::new("sleep");
            pinfold::set_environment(command.arg("600"), machine, plan, task);
            let child = self
                .backend
                .spawn(Placement::from(task).cgroup(&group), command)?;
            self.children
                .entry(name.to_owned())
                .or_default()
                .push(child);
        }
        // Until `persist`, a failure or a crash ends the job. So no half-started job is ever
        // adopted.
        job.persist()?;
        writeln!(self.log, "{name}: started on CPUs {}", grant.cpus)?;
        self.jobs.insert(name.to_owned(), (job, vec![step]));
        Ok(())
    }

    /// Asks a job to end, kills it after the grace period, and releases its grant.
    async fn stop(&mut self, name: &str) -> Result {
        if let Some((job, _)) = self.jobs.get(name) {
            job.signal(Signal::TERMINATE)?;
            timeout(GRACE, self.wait_until_empty(job))
                .await
                .unwrap_or(Ok(()))?;
            job.signal(Signal::KILL)?;
        }
        // All of its processes are killed, so forget the job even if the clean-up below fails.
        if let Some((job, steps)) = self.jobs.remove(name) {
            for step in steps {
                let mut ending = step.begin_end(Leftovers::Kill);
                while !ending.try_finish()? {
                    sleep(Duration::from_millis(10)).await;
                }
            }
            writeln!(
                self.log,
                "{name}: used {}",
                serde_json::to_string(&job.usage()?)?
            )?;
            job.end()?;
        }
        for child in self.children.remove(name).unwrap_or_default() {
            ended(child.watch()?).await?;
            child.wait()?;
        }
        self.state.ledger.release(name);
        self.state.priorities.remove(name);
        self.commit()
    }

    /// Waits for a job's last process, also if an earlier agent started it.
    async fn wait_until_empty(&self, job: &Job) -> Result {
        while let Some(&process) = job.processes()?.first() {
            match self.backend.watch(process) {
                Ok(watch) => ended(watch).await?,
                // It has just ended.
                Err(_) => sleep(Duration::from_millis(1)).await,
            }
        }
        Ok(())
    }

    /// Moves the shared jobs to the CPUs that no job holds now, and stores the state.
    fn commit(&mut self) -> Result {
        let before = self.state.ledger.clone();
        for name in self.state.ledger.reshare(&self.machine) {
            let grants = before.grant(&name).zip(self.state.ledger.grant(&name));
            if let (Some((old, new)), Some((job, _))) = (grants, self.jobs.get(&name)) {
                job.apply(&self.machine, old, new)?;
                writeln!(self.log, "{name}: moved to CPUs {}", job.granted()?.cpus)?;
            }
        }
        let temporary = self.file.with_extension("new");
        fs::write(&temporary, serde_json::to_vec(&self.state)?)?;
        Ok(fs::rename(temporary, &self.file)?)
    }
}

/// A watch becomes readable when its process ends. tokio polls it as it would a pipe.
async fn ended(watch: OwnedFd) -> io::Result<()> {
    Receiver::from_owned_fd_unchecked(watch)?.readable().await
}

/// The first agent fills the node and exits. Its jobs keep running.
pub(crate) async fn first(backend: Arc<dyn Backend>, file: &Path, log: &mut dyn Write) -> Result {
    let mut agent = Agent::open(backend, file, log).await?;
    let web = JobSpec::tasks(2).millicpus(250).max_millicpus(500);
    agent.start("web", 2, web.memory(ByteSize::mib(64))).await?;
    let spare = agent.state.ledger.free(&agent.machine).spare_cpus;
    agent
        .start("batch", 1, JobSpec::tasks(1).cpus(spare))
        .await?;
    agent.start("idle", 0, JobSpec::tasks(1).cpus(1)).await
}

/// The second agent adopts those jobs, preempts one for an urgent job, and then stops them all.
pub(crate) async fn second(backend: Arc<dyn Backend>, file: &Path, log: &mut dyn Write) -> Result {
    let mut agent = Agent::open(backend, file, log).await?;
    agent.start("urgent", 3, JobSpec::tasks(1).cpus(1)).await?;
    agent.stop("urgent").await?;
    agent.stop("web").await
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Result {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("state.json");
    first(pinfold::backend()?, &file, &mut io::stdout()).await?;
    second(pinfold::backend()?, &file, &mut io::stdout()).await
}
