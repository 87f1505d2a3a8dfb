//! Admitting one job: scan, plan, claim, scan again. The parent module describes the protocol.

use std::time::{Duration, Instant};

use pinfold_backend::BackendError;
use pinfold_placement::{Grant, JobSpec, Ledger, LedgerError};
use pinfold_topo_model::{CpuSet, Topology};

use super::directory::Directory;
use super::holder::{Holder, pid_namespace};
use super::own_files::{OwnFiles, Wakeup};
use super::queue::Wants;
use super::record::{Id, MAX_NAME_BYTES, Record, Resources, Sharing, State, VERSION, random};
use super::snapshot::{LiveEntry, Snapshot};
use super::{Lease, LedgerFileError, Lifetime, Request, Result};

const MAX_ATTEMPTS: u32 = 1000;
/// Until this attempt, a job that finds no room retries while any job has an unconfirmed claim,
/// since that claim may be withdrawn.
const ATTEMPTS_WHILE_CLAIMED: u32 = 6;
const MAX_BACKOFF: Duration = Duration::from_millis(250);
/// How long a new job waits for shared jobs to leave its CPUs. On a busy machine, a shared job can
/// take seconds to report that it cannot move. A stopped job is not waited for.
const MOVE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Admission<'a> {
    job: &'a JobSpec,
    request: &'a Request,
    holder: Holder,
    files: OwnFiles,
    /// Whether the job is in the queue. It then gets nothing that an older waiter wants.
    is_queued: bool,
}

/// Why a job gets nothing now, and what it must wait for.
struct Blocked(LedgerFileError, Wants);

/// The outer error is final. The inner one means that waiting can help.
type MaybeBlocked<T> = Result<Result<T, Blocked>>;

impl<'a> Admission<'a> {
    pub(super) fn new(
        directory: Directory,
        job: &'a JobSpec,
        request: &'a Request,
    ) -> Result<Self> {
        let holder = match (request.lifetime, &request.pinning) {
            (_, Some(pinning)) => pinning.holder()?,
            (Lifetime::Lease | Lifetime::None, _) => Holder::Lease,
            (Lifetime::Process(pid), _) => {
                Holder::process(pid).ok_or(LedgerFileError::NoSuchProcess(pid))?
            }
            (Lifetime::UntilReleased, _) => Holder::Nobody,
        };
        if request
            .name
            .as_ref()
            .is_some_and(|name| name.len() > MAX_NAME_BYTES)
        {
            return Err(LedgerFileError::LongName);
        }
        let shortened = |name: &String| {
            let start = (0..=MAX_NAME_BYTES).rev().find_map(|len| name.get(..len));
            start.unwrap_or_default().to_owned()
        };
        let record = Record {
            version: VERSION,
            id: Id::new(),
            fifo: Id::new(),
            host: directory.host.clone(),
            boot: directory.boot.clone(),
            name: String::new(),
            program: request.program.as_ref().map(shortened),
            inside: Vec::new(),
            holder: Holder::Lease,
            state: State::Waiting(Wants::default()),
        };
        let files = OwnFiles::new(directory, record);
        Ok(Self {
            job,
            request,
            holder,
            files,
            is_queued: false,
        })
    }

    pub(super) fn admit_now(mut self, topology: &Topology) -> Result<Lease> {
        match self.try_admit(topology)? {
            Ok(granted) => Ok(self.into_lease(granted)),
            Err(Blocked(error, _)) => Err(error),
        }
    }

    pub(super) fn admit_or_wait(
        mut self,
        mut machine: impl FnMut() -> Result<Topology, BackendError>,
        waiting: impl FnOnce(&LedgerFileError),
    ) -> Result<(Lease, Topology)> {
        self.is_queued = true;
        let mut waiting = Some(waiting);
        let mut topology = machine()?;
        loop {
            let Blocked(why, wants) = match self.try_admit(&topology) {
                Ok(Ok(granted)) => return Ok((self.into_lease(granted), topology)),
                Ok(Err(blocked)) => blocked,
                // A partition may have ended between reading the machine and scanning the ledger.
                // So the error is final only if the machine is still the same.
                Err(refusal) => match machine()? {
                    now if now.allowed_cpus() == topology.allowed_cpus()
                        && now.inherited_cpus() == topology.inherited_cpus() =>
                    {
                        return Err(refusal);
                    }
                    now => {
                        topology = now;
                        continue;
                    }
                },
            };
            let state = State::Waiting(wants);
            if self.files.is_published() && self.files.record.state == state {
                while self.files.sleep(None, self.request.cancel.interval()) == Wakeup::Timeout {
                    self.request.cancel.check()?;
                    self.require_holder()?;
                }
                if self.files.is_released() {
                    return Err(LedgerError::NoSuchJob(self.files.record.name.clone()).into());
                }
            } else {
                // Until this entry is written, nobody wakes the job for a change to the ledger. It
                // may have missed one, so it tries once more before it sleeps.
                self.files.record.state = state;
                self.files.publish(None)?;
                match waiting.take() {
                    Some(notify) => notify(&why),
                    None => self.files.directory.scan_and_wake(),
                }
            }
            self.request.cancel.check()?;
            self.require_holder()?;
            topology = machine()?;
        }
    }

    /// Fails if the holder has ended, since other jobs would treat its grant as free at once.
    fn require_holder(&self) -> Result<()> {
        let ended = self.holder.ended_process();
        ended.map_or(Ok(()), |pid| Err(LedgerFileError::NoSuchProcess(pid)))
    }

    fn into_lease(self, (grant, snapshot): (Grant, Snapshot)) -> Lease {
        let files = (self.request.lifetime != Lifetime::None).then_some(self.files);
        Lease::new(grant, files, snapshot)
    }

    /// Runs the protocol until a claim is confirmed or the job is blocked.
    fn try_admit(&mut self, topology: &Topology) -> MaybeBlocked<(Grant, Snapshot)> {
        for attempt in 1..=MAX_ATTEMPTS {
            let before = self.files.directory.scan_after_repairs()?;
            let start = Instant::now();
            self.files.choose_watcher(&before);
            self.resolve_names(&before)?;
            let is_fresh_claim = |other: &LiveEntry| {
                other.responsive && matches!(other.record.state, State::Claimed(_))
            };
            match self.plan_or_block(&before, topology)? {
                Err(_)
                    if attempt < ATTEMPTS_WHILE_CLAIMED
                        && before.entries.iter().any(is_fresh_claim) => {}
                Err(blocked) => return Ok(Err(blocked)),
                Ok((grant, _)) if self.request.lifetime == Lifetime::None => {
                    return Ok(Ok((grant, before)));
                }
                Ok((grant, resources)) => {
                    if let Some(after) = self.claim(&before, &grant, resources)? {
                        return Ok(Ok((grant, after)));
                    }
                }
            }
            // Random exponential backoff, so that two jobs do not keep colliding.
            let longest = MAX_BACKOFF.min(start.elapsed().saturating_mul(1 << attempt.min(10)));
            std::thread::sleep(longest * (random() % 1024) as u32 / 1024);
        }
        Err(LedgerFileError::Contended)
    }

    /// Chooses the job's name, and finds the jobs that it is inside.
    fn resolve_names(&mut self, snapshot: &Snapshot) -> Result<(), LedgerError> {
        let own = &mut self.files.record;
        if let (Some(outer), true) = (&self.request.inside, own.name.is_empty()) {
            own.inside = snapshot.ancestry(outer);
        }
        let is_taken = |name: &String| {
            let mut jobs = snapshot.jobs();
            jobs.any(|(other, _)| other.user == snapshot.user && other.record.name == *name)
        };
        let stem = format!("job-{}", std::process::id());
        let numbered = (2_u64..).map(|count| format!("{stem}-{count}"));
        own.name = match &self.request.name {
            Some(name) if is_taken(name) => return Err(LedgerError::NameTaken(name.clone())),
            Some(name) => name.clone(),
            None => ([stem.clone()].into_iter().chain(numbered))
                .find(|name| !is_taken(name))
                .unwrap_or_default(),
        };
        Ok(())
    }

    /// What the job would get, or why it must wait. Fails if waiting could never help.
    fn plan_or_block(
        &self,
        snapshot: &Snapshot,
        topology: &Topology,
    ) -> MaybeBlocked<(Grant, Resources)> {
        let own = &self.files.record;
        let pinning = self.request.pinning.as_ref();
        let adjusted =
            pinning.map(|it| it.without_earlier_grants(&self.files.directory, snapshot, topology));
        let snapshot = adjusted.as_ref().unwrap_or(snapshot);
        let ahead: Vec<_> = snapshot.ahead_of(own).filter(|_| self.is_queued).collect();
        let mut wanted = Wants::default();
        ahead.iter().for_each(|wants| wanted.add(wants));

        let mut ledger = snapshot.ledger(topology, own);
        wanted.withhold_from(self.job, &mut ledger);
        let refusal = match self.plan(ledger, topology) {
            Ok(granted) => return Ok(Ok(granted)),
            Err(LedgerError::Refused(refusal)) => refusal,
            Err(error) => return Err(error.into()),
        };
        // Waiting is useless unless the job fits the idle machine, and also fits beside the shared
        // jobs that it was started in.
        let idle = &*snapshot.idle_machine(topology, &own.inside);
        self.plan(snapshot.empty_ledger(idle, own), idle)?;
        let only_ancestors = snapshot.only_ancestors(own);
        if only_ancestors.siblings(own).next().is_some()
            && let Err(LedgerError::Refused(refusal)) =
                self.plan(only_ancestors.ledger(idle, own), idle)
        {
            let outers = only_ancestors.holders(own);
            return Err(LedgerFileError::KeptByOuter { refusal, outers });
        }

        let wants = Wants::lacking(
            idle,
            &self.request.translation.without_lists(self.job),
            &refusal.reason,
        );
        let why = match ahead.len() {
            0 => LedgerFileError::NoRoom {
                refusal,
                holders: snapshot.holders(own),
            },
            jobs => LedgerFileError::Queued { jobs },
        };
        Ok(Err(Blocked(why, wants)))
    }

    /// Plans the job on `ledger`, as a shared job or an exclusive one.
    fn plan(
        &self,
        mut ledger: Ledger,
        topology: &Topology,
    ) -> Result<(Grant, Resources), LedgerError> {
        let Request {
            shared,
            pinned,
            partition,
            ..
        } = *self.request;
        let translated =
            |held: &CpuSet| (self.request.translation).apply(topology, self.job, held, &ledger);
        let (grant, pool) = if shared || self.job.millicpus.is_some() {
            let job = translated(ledger.held_cpus());
            let job = ledger.join(topology, "", &job)?.clone();
            // Only the holder of a lease moves its job, and it needs this pid namespace's /proc to
            // find the job's processes.
            let has_mover = self.holder == Holder::Lease && pid_namespace().is_some();
            let movable = job.movable && !pinned && has_mover;
            (
                job.grant,
                Some(Sharing {
                    scope: job.scope,
                    movable,
                }),
            )
        } else {
            let taken = ledger.held_cpus() | &ledger.kept_for_shared_jobs(topology, &CpuSet::new());
            let job = translated(&taken);
            (ledger.admit(topology, "", &job)?.clone(), None)
        };
        let resources = Resources {
            pool,
            partition,
            ..Resources::of(&grant)
        };
        Ok((grant, resources))
    }

    /// Claims a grant that was planned on `before`, and confirms it if there is no conflict.
    /// Returns the second scan, or `None` if the claim was withdrawn.
    fn claim(
        &mut self,
        before: &Snapshot,
        grant: &Grant,
        resources: Resources,
    ) -> Result<Option<Snapshot>> {
        let waited = self.files.is_published();
        let earlier = std::mem::replace(
            &mut self.files.record.state,
            State::Claimed(resources.clone()),
        );
        self.files.publish(None)?;
        let after = self.files.directory.rescan(before)?;
        if !(is_uncontested(&self.files.record, &resources, before, &after)
            && self.wait_for_shared_jobs(&after, &resources)?)
        {
            self.files.record.state = earlier;
            if waited {
                self.files.publish(None)?;
            } else {
                self.files.withdraw();
            }
            after.wake_sleepers(&self.files.directory);
            return Ok(None);
        }
        self.files.record.holder = self.holder.clone();
        self.files.record.state = State::Granted(resources);
        self.files.publish(Some(&grant.plan))?;
        self.files.persistent = self.holder != Holder::Lease;
        if waited {
            after.wake_waiters(&self.files.directory);
        }
        Ok(Some(after))
    }

    /// Wakes the shared jobs, and waits until they have left the claimed CPUs or the time is up.
    /// Returns false if one of them turns out to be unable to move.
    fn wait_for_shared_jobs(&self, snapshot: &Snapshot, resources: &Resources) -> Result<bool> {
        let OwnFiles {
            directory, record, ..
        } = &self.files;
        let is_in_the_way = |other: &&LiveEntry| {
            let shared = other
                .record
                .resources()
                .filter(|other| other.pool.is_some());
            other.responsive
                && resources.pool.is_none()
                && shared.is_some_and(|other| !other.cpus.is_disjoint(&resources.cpus))
        };
        if resources.pool.is_none() {
            snapshot.wake_shared(directory);
        }
        let (start, mut blocked) = (
            Instant::now(),
            snapshot.siblings(record).any(|other| is_in_the_way(&other)),
        );
        while blocked && start.elapsed() < MOVE_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 4));
            let now = directory.rescan(snapshot)?;
            let staying: Vec<_> = now.siblings(record).filter(is_in_the_way).collect();
            if staying.iter().any(|other| !other.record.needs_wakeups()) {
                return Ok(false);
            }
            blocked = !staying.is_empty();
        }
        Ok(true)
    }
}

/// Whether the claim is visible in `after`, and conflicts with no job that is new or has changed
/// since `before`.
fn is_uncontested(
    own: &Record,
    resources: &Resources,
    before: &Snapshot,
    after: &Snapshot,
) -> bool {
    // Suppose that a shared job needs one of two cores. Two new jobs may each take one, and each
    // count on the other core staying free. So while there is a shared job, any two new exclusive
    // jobs conflict.
    let has_shared_job = after.jobs().any(|(_, other)| other.pool.is_some());
    let conflicts = |(LiveEntry { user, record, .. }, other): (&LiveEntry, &Resources)| {
        let is_new = || {
            before
                .get(&record.id)
                .and_then(|old| old.record.resources())
                != Some(other)
        };
        let same_name = *user == after.user && record.name == own.name;
        let both_exclusive = resources.pool.is_none() && other.pool.is_none();
        record.id != own.id
            && (same_name || resources.may_conflict(other) || has_shared_job && both_exclusive)
            && is_new()
    };
    after.get(&own.id).is_some() && !after.jobs().any(conflicts)
}
