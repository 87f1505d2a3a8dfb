//! Getting a grant without a lock, which a stopped process could keep from everyone.
//!
//! A job reads the entries, plans, writes its claim, and reads them again. Of two jobs that came at
//! the same time, at least one then sees the other. It withdraws, and tries again after a pause.

use std::time::{Duration, Instant};

use pinfold_backend::BackendError;
use pinfold_placement::{Grant, JobSpec, Ledger, LedgerError};
use pinfold_topo_model::{CpuSet, Topology};

use super::directory::Directory;
use super::holder::{Holder, pid_namespace};
use super::post::{Heard, Post};
use super::queue::Wants;
use super::record::{Id, LONGEST_NAME, Record, Sharing, Stake, State, VERSION, random};
use super::snapshot::{Seen, Snapshot};
use super::{Lease, LedgerFileError, Request, Result, Tenure};

const MOST_ATTEMPTS: u32 = 1000;
/// For so many attempts, a job that finds no room waits to see if a fresh claim is withdrawn.
const PATIENT_ATTEMPTS: u32 = 6;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long a newcomer gives shared jobs to leave its CPUs before it starts. On a busy machine
/// it takes a while to learn that one cannot. One that is stopped is given up on sooner.
const MOVING_TIME: Duration = Duration::from_secs(5);

pub(super) struct Admission<'a> {
    job: &'a JobSpec,
    request: &'a Request,
    holder: Holder,
    post: Post,
    /// It leaves to older waiters what they want.
    queues: bool,
}

/// Why a job gets nothing now, and what it must wait for.
struct Obstacle(LedgerFileError, Wants);

type Answer<T> = Result<Result<T, Obstacle>>;

impl<'a> Admission<'a> {
    pub(super) fn new(
        directory: Directory,
        job: &'a JobSpec,
        request: &'a Request,
    ) -> Result<Self> {
        let holder = match (request.tenure, &request.pinning) {
            (_, Some(pinning)) => pinning.holder()?,
            (Tenure::Lease | Tenure::None, _) => Holder::Lease,
            (Tenure::Process(pid), _) => {
                Holder::process(pid).ok_or(LedgerFileError::NoSuchProcess(pid))?
            }
            (Tenure::UntilReleased, _) => Holder::Nobody,
        };
        if request
            .name
            .as_ref()
            .is_some_and(|name| name.len() > LONGEST_NAME)
        {
            return Err(LedgerFileError::LongName);
        }
        let shortened = |name: &String| {
            let start = (0..=LONGEST_NAME).rev().find_map(|len| name.get(..len));
            start.unwrap_or_default().to_owned()
        };
        let record = Record {
            version: VERSION,
            id: Id::new(),
            bell: Id::new(),
            host: directory.host.clone(),
            boot: directory.boot.clone(),
            name: String::new(),
            program: request.program.as_ref().map(shortened),
            inside: Vec::new(),
            holder: Holder::Lease,
            state: State::Wants(Wants::default()),
        };
        let post = Post::new(directory, record);
        Ok(Self {
            job,
            request,
            holder,
            post,
            queues: false,
        })
    }

    pub(super) fn now(mut self, topology: &Topology) -> Result<Lease> {
        match self.attempt(topology)? {
            Ok(granted) => Ok(self.into_lease(granted)),
            Err(Obstacle(error, _)) => Err(error),
        }
    }

    pub(super) fn wait(
        mut self,
        mut machine: impl FnMut() -> Result<Topology, BackendError>,
        waiting: impl FnOnce(&LedgerFileError),
    ) -> Result<(Lease, Topology)> {
        self.queues = true;
        let mut waiting = Some(waiting);
        let mut topology = machine()?;
        loop {
            let Obstacle(why, wants) = match self.attempt(&topology) {
                Ok(Ok(granted)) => return Ok((self.into_lease(granted), topology)),
                Ok(Err(obstacle)) => obstacle,
                // CPUs may have come back between the look at the machine and that at the ledger.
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
            let state = State::Wants(wants);
            if self.post.is_published() && self.post.record.state == state {
                while self.post.listen(None, self.request.cancel.interval()) == Heard::Nothing {
                    self.request.cancel.check()?;
                    self.require_holder()?;
                }
                if self.post.is_released() {
                    return Err(LedgerError::NoSuchJob(self.post.record.name.clone()).into());
                }
            } else {
                // Nobody rang for what changed before this, so it looks again before it sleeps.
                self.post.record.state = state;
                self.post.publish(None)?;
                match waiting.take() {
                    Some(tell) => tell(&why),
                    None => self.post.directory.announce(),
                }
            }
            self.request.cancel.check()?;
            self.require_holder()?;
            topology = machine()?;
        }
    }

    /// A grant for a process that has ended would be free for others from the start.
    fn require_holder(&self) -> Result<()> {
        let ended = self.holder.ended_process();
        ended.map_or(Ok(()), |pid| Err(LedgerFileError::NoSuchProcess(pid)))
    }

    fn into_lease(self, (grant, snapshot): (Grant, Snapshot)) -> Lease {
        let post = (self.request.tenure != Tenure::None).then_some(self.post);
        Lease::new(grant, post, snapshot)
    }

    fn attempt(&mut self, topology: &Topology) -> Answer<(Grant, Snapshot)> {
        for attempt in 1..=MOST_ATTEMPTS {
            let before = self.post.directory.look_for_all()?;
            let start = Instant::now();
            self.post.follow(&before);
            self.introduce(&before)?;
            let is_fresh_claim =
                |other: &Seen| other.awake && matches!(other.record.state, State::Claims(_));
            match self.offer(&before, topology)? {
                Err(_)
                    if attempt < PATIENT_ATTEMPTS && before.entries.iter().any(is_fresh_claim) => {}
                Err(obstacle) => return Ok(Err(obstacle)),
                Ok((grant, _)) if self.request.tenure == Tenure::None => {
                    return Ok(Ok((grant, before)));
                }
                Ok((grant, stake)) => {
                    if let Some(after) = self.claim(&before, &grant, stake)? {
                        return Ok(Ok((grant, after)));
                    }
                }
            }
            let longest = LONGEST_PAUSE.min(start.elapsed().saturating_mul(1 << attempt.min(10)));
            std::thread::sleep(longest * (random() % 1024) as u32 / 1024);
        }
        Err(LedgerFileError::Contended)
    }

    /// Chooses the job's name, and finds the jobs that it is inside.
    fn introduce(&mut self, snapshot: &Snapshot) -> Result<(), LedgerError> {
        let own = &mut self.post.record;
        if let (Some(outer), true) = (&self.request.inside, own.name.is_empty()) {
            own.inside = snapshot.lineage(outer);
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

    /// What the job would get, or why it must wait. It is an error if waiting would be in vain.
    fn offer(&self, snapshot: &Snapshot, topology: &Topology) -> Answer<(Grant, Stake)> {
        let own = &self.post.record;
        let pinning = self.request.pinning.as_ref();
        let discounted = pinning.map(|it| it.discount(&self.post.directory, snapshot, topology));
        let snapshot = discounted.as_ref().unwrap_or(snapshot);
        let ahead: Vec<_> = snapshot.ahead_of(own).filter(|_| self.queues).collect();
        let mut wanted = Wants::default();
        ahead.iter().for_each(|wants| wanted.add(wants));

        let mut ledger = snapshot.ledger(topology, own);
        wanted.keep_from(self.job, &mut ledger);
        let refusal = match self.plan(ledger, topology) {
            Ok(granted) => return Ok(Ok(granted)),
            Err(LedgerError::Refused(refusal)) => refusal,
            Err(error) => return Err(error.into()),
        };
        let whole = &*snapshot.undisturbed(topology, &own.inside);
        self.plan(snapshot.empty_ledger(whole, own), whole)?;
        let around = snapshot.around(own);
        if around.rivals(own).next().is_some()
            && let Err(LedgerError::Refused(refusal)) = self.plan(around.ledger(whole, own), whole)
        {
            let outers = around.holders(own);
            return Err(LedgerFileError::KeptByOuter { refusal, outers });
        }

        let wants = Wants::lacking(
            whole,
            &self.request.translation.unlisted(self.job),
            &refusal.reason,
        );
        if !ahead.is_empty() {
            return Ok(Err(Obstacle(
                LedgerFileError::Queued { jobs: ahead.len() },
                wants,
            )));
        }
        let holders = snapshot.holders(own);
        Ok(Err(Obstacle(
            LedgerFileError::NoRoom { refusal, holders },
            wants,
        )))
    }

    fn plan(&self, mut ledger: Ledger, topology: &Topology) -> Result<(Grant, Stake), LedgerError> {
        let Request {
            shared,
            pinned,
            partition,
            ..
        } = *self.request;
        let beside =
            |held: &CpuSet| (self.request.translation).beside(topology, self.job, held, &ledger);
        let (grant, pool) = if shared || self.job.millicpus.is_some() {
            let job = beside(ledger.held_cpus());
            let job = ledger.join(topology, "", &job)?.clone();
            // Its processes are found through /proc.
            let movable = job.movable && !pinned && pid_namespace().is_some();
            (
                job.grant,
                Some(Sharing {
                    scope: job.scope,
                    movable,
                }),
            )
        } else {
            let taken = ledger.held_cpus() | &ledger.kept(topology, &CpuSet::new());
            let job = beside(&taken);
            (ledger.admit(topology, "", &job)?.clone(), None)
        };
        let stake = Stake {
            pool,
            partition,
            ..Stake::of(&grant)
        };
        Ok((grant, stake))
    }

    /// Claims what was planned on `before`. Gives the ledger as it is then, unless the job lost.
    fn claim(
        &mut self,
        before: &Snapshot,
        grant: &Grant,
        stake: Stake,
    ) -> Result<Option<Snapshot>> {
        let waited = self.post.is_published();
        let earlier = std::mem::replace(&mut self.post.record.state, State::Claims(stake.clone()));
        self.post.publish(None)?;
        let after = self.post.directory.look_again(before)?;
        if !(stands(&self.post.record, &stake, before, &after)
            && self.is_vacated(&after, &stake)?)
        {
            self.post.record.state = earlier;
            if waited {
                self.post.publish(None)?;
            } else {
                self.post.withdraw();
            }
            after.ring_waiters(&self.post.directory);
            after.ring_shared(&self.post.directory);
            return Ok(None);
        }
        self.post.record.holder = self.holder.clone();
        self.post.record.state = State::Has(stake);
        self.post.publish(Some(&grant.plan))?;
        self.post.lasting = self.holder != Holder::Lease;
        if waited {
            after.ring_waiters(&self.post.directory);
        }
        Ok(Some(after))
    }

    /// Has shared jobs leave the claimed CPUs. False if one finds that it cannot.
    fn is_vacated(&self, snapshot: &Snapshot, stake: &Stake) -> Result<bool> {
        let Post {
            directory, record, ..
        } = &self.post;
        let is_in_the_way = |other: &&Seen| {
            let shared = other.record.stake().filter(|other| other.pool.is_some());
            other.awake
                && stake.pool.is_none()
                && shared.is_some_and(|other| !other.cpus.is_disjoint(&stake.cpus))
        };
        if stake.pool.is_none() {
            snapshot.ring_shared(directory);
        }
        let (start, mut blocked) = (
            Instant::now(),
            snapshot.rivals(record).any(|other| is_in_the_way(&other)),
        );
        while blocked && start.elapsed() < MOVING_TIME {
            std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 4));
            let now = directory.look_again(snapshot)?;
            let staying: Vec<_> = now.rivals(record).filter(is_in_the_way).collect();
            if staying.iter().any(|other| !other.record.listens()) {
                return Ok(false);
            }
            blocked = !staying.is_empty();
        }
        Ok(true)
    }
}

/// Whether others can see the claim, and nothing that it was planned without clashes with it.
fn stands(own: &Record, stake: &Stake, before: &Snapshot, after: &Snapshot) -> bool {
    // Two newcomers may each have left a shared job the cores that the other took.
    let has_pool = after.jobs().any(|(_, other)| other.pool.is_some());
    let clashes = |(Seen { user, record, .. }, other): (&Seen, &Stake)| {
        let is_new = || before.get(&record.id).and_then(|old| old.record.stake()) != Some(other);
        let same_name = *user == after.user && record.name == own.name;
        let both_hold = stake.pool.is_none() && other.pool.is_none();
        record.id != own.id
            && (same_name || stake.may_clash(other) || has_pool && both_hold)
            && is_new()
    };
    after.get(&own.id).is_some() && !after.jobs().any(clashes)
}
