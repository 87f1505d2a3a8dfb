//! The devices of one class that a job can choose from.

use std::borrow::Cow;
use std::cmp::Reverse;

use pinfold_topo_model::{CpuId, CpuSet, Device, GpuPartition, Level, PciAddress, Topology};

use super::scope::resolve;
use super::{Context, dealer, shape, tree};
use crate::ledger::Hold;
use crate::{AssignedDevice, DeviceClass, DeviceId, GpuVisibility, Reason};

/// One thing to give out: a NIC, a GPU or a partition of one.
pub(super) struct Candidate<'a> {
    pub(super) id: DeviceId,
    pub(super) device: &'a Device,
    pub(super) near: Cow<'a, CpuSet>,
    /// The first CPU of `near` in logical order.
    pub(super) landmark: CpuId,
    /// Whether it is a fabric NIC, which tasks and jobs share unasked.
    pub(super) fabric: bool,
    /// How many tasks of other jobs share it.
    pub(super) users: usize,
}

impl Candidate<'_> {
    pub(super) fn assigned(&self) -> AssignedDevice {
        AssignedDevice {
            pci: self.id.pci,
            kind: self.device.kind,
            partition: self.id.partition,
            fabric: self.fabric,
        }
    }
}

/// How far a device is from `cpus`, of which `first` is one: the distance between their nodes, and
/// whether those differ, and their packages.
pub(super) fn remoteness(
    topology: &Topology,
    cpus: &CpuSet,
    first: CpuId,
    device: &Candidate,
) -> (u32, bool, bool) {
    let to = if device.near.is_disjoint(cpus) {
        device.landmark
    } else {
        first
    };
    let homes = tree::home(topology, first).zip(tree::home(topology, to));
    let apart = |level| topology.index_of(level, first) != topology.index_of(level, to);
    let distance = homes.and_then(|(from, to)| topology.distance(from, to));
    (
        distance.unwrap_or(0),
        apart(Level::Numa),
        apart(Level::Package),
    )
}

/// The devices of one class that are visible and free.
pub(super) struct Shelf<'a> {
    pub(super) class: DeviceClass,
    /// How many a task gets.
    pub(super) each: usize,
    /// In the order of their CPUs, or of their runtime if `ranked`.
    pub(super) free: Vec<Candidate<'a>>,
    /// Whether ranks must take them in order.
    pub(super) ranked: bool,
}

/// The CPUs to which the device at an address is local.
pub(super) fn near<'a>(context: Context<'a>, pci: PciAddress) -> Result<Cow<'a, CpuSet>, Reason> {
    let devices = context.topology.devices().ok_or(Reason::DevicesUnknown)?;
    let Ok(index) = devices.binary_search_by_key(&pci, |device| device.pci) else {
        return Err(Reason::NoSuchDevice {
            key: "device_near".into(),
            device: DeviceId {
                pci,
                partition: None,
            },
        });
    };
    match context.job.device_near.get(&pci) {
        Some(location) => {
            let cpus = resolve(context, "device_near", location)?;
            Ok(Cow::Owned(shape::domains_around(
                context.topology,
                Level::Core,
                &cpus,
            )))
        }
        None => Ok(Cow::Borrowed(&devices[index].cpus)),
    }
}

impl<'a> Shelf<'a> {
    /// `None` if the job asks for none of the class.
    pub(super) fn new(context: Context<'a>, class: DeviceClass) -> Result<Option<Self>, Reason> {
        let Context { topology, job, .. } = context;
        let Some(each) = class.per_task(job) else {
            return Ok(None);
        };
        job.device_near
            .keys()
            .try_for_each(|&pci| near(context, pci).map(drop))?;
        // CUDA may use only the first MIG instance of a task.
        let is_usable = |device: &Device, part: usize| {
            each == 1
                || !device
                    .partitions
                    .get(part)
                    .is_some_and(GpuPartition::is_mig_instance)
        };
        let mut free: Vec<Candidate> = Vec::new();
        let devices = topology.devices().ok_or(Reason::DevicesUnknown)?;
        for device in devices.iter().filter(|device| !device.down) {
            for (id, _) in class
                .ids(device)
                .zip(0..)
                .filter(|&(_, part)| is_usable(device, part))
            {
                let near = near(context, id.pci)?;
                let twin = free.last().filter(|last| last.near == near);
                free.push(Candidate {
                    id,
                    device,
                    landmark: twin
                        .map_or_else(|| dealer::first_cpu(topology, &near), |twin| twin.landmark),
                    near,
                    fabric: class == DeviceClass::Nic && device.is_fabric(),
                    users: 0,
                });
            }
        }
        // A fabric NIC beats a plain one wherever it sits, and is never too busy.
        if free.iter().filter(|nic| nic.fabric).count() >= each as usize {
            free.retain(|nic| nic.fabric);
        }
        free.sort_by_key(|candidate| topology.position(candidate.landmark));

        let mut shelf = Self {
            class,
            each: each as usize,
            free,
            ranked: false,
        };
        if class == DeviceClass::Gpu {
            shelf.follow_runtime(context)?;
        }
        shelf.leave_out_held(context);
        Ok(Some(shelf))
    }

    /// Leaves out the devices that other jobs keep to themselves.
    fn leave_out_held(&mut self, Context { job, held, .. }: Context) {
        self.free
            .retain_mut(|candidate| match held.hold_on(candidate.id) {
                None => true,
                Some(Hold::Shared(tasks)) => {
                    candidate.users = tasks;
                    job.share_devices || candidate.fabric
                }
                Some(Hold::Alone) => false,
            });
    }

    /// Of `open` GPUs that other jobs share, a job may join only the least used, and those that it
    /// is on already.
    pub(super) fn keep_least_used(&self, context: Context, open: &mut Vec<usize>) {
        if self.class != DeviceClass::Gpu || !context.job.share_devices {
            return;
        }
        let mut users: Vec<usize> = open.iter().map(|&gpu| self.free[gpu].users).collect();
        users.sort_unstable();
        let most = users.get(self.each - 1).copied().unwrap_or(usize::MAX);
        let own = context.before.iter().flat_map(|task| &task.devices);
        open.retain(|&gpu| {
            let Candidate { users, id, .. } = self.free[gpu];
            users <= most || own.clone().any(|own| own.id() == id)
        });
    }

    /// The `open` devices by model, the commonest first.
    pub(super) fn by_model(&self, open: &[usize]) -> Vec<Vec<usize>> {
        let model = |device: usize| {
            let Device {
                vendor, product, ..
            } = self.free[device].device;
            (vendor, product)
        };
        let mut models: Vec<Vec<usize>> = Vec::new();
        for &device in open {
            match models
                .iter_mut()
                .find(|alike| model(alike[0]) == model(device))
            {
                Some(alike) => alike.push(device),
                None => models.push(vec![device]),
            }
        }
        models.sort_by_key(|alike| Reverse(alike.len()));
        models
    }

    /// Whether the `open` devices are enough for so many tasks.
    pub(super) fn serves(&self, context: Context, open: &[usize], tasks: usize) -> bool {
        let fabric = open
            .iter()
            .filter(|&&device| self.free[device].fabric)
            .count();
        let exclusive = if context.job.share_devices { 1 } else { tasks };
        self.each.saturating_sub(fabric) * exclusive <= open.len() - fabric
    }

    /// The fewest users that the busiest of some devices can have after `uses` more, of which none
    /// takes more than `most`; and how many of them then have that many.
    pub(super) fn level(
        users: impl Iterator<Item = usize> + Clone,
        uses: usize,
        most: usize,
    ) -> (usize, usize) {
        let room = |level: usize| {
            users
                .clone()
                .map(|users| level.saturating_sub(users).min(most))
                .sum::<usize>()
        };
        let busiest = users.clone().max().unwrap_or(0);
        let level = (1..=busiest + most)
            .find(|&level| room(level) >= uses)
            .unwrap_or(busiest + most);
        (level, uses.saturating_sub(room(level - 1)))
    }

    fn follow_runtime(
        &mut self,
        Context {
            topology,
            job,
            held,
            ..
        }: Context,
    ) -> Result<(), Reason> {
        let all_visible = job.gpu_visibility == Some(GpuVisibility::All);
        if job.gpu_list.is_none() && !all_visible {
            return Ok(());
        }
        let natural: Vec<DeviceId> = DeviceId::gpus(topology).map(|(id, _)| id).collect();
        let mut listed = job.gpu_list.as_deref().unwrap_or(&natural);
        let place = |&device| {
            natural
                .iter()
                .position(|&id| id == device)
                .ok_or(Reason::NoSuchDevice {
                    key: "gpu_list".into(),
                    device,
                })
        };
        self.ranked = !listed
            .iter()
            .map(place)
            .collect::<Result<Vec<_>, _>>()?
            .is_sorted()
            || all_visible;
        if all_visible {
            // Rank r must get the runtime's GPU r, so none can be skipped.
            listed = &listed[..listed
                .iter()
                .take_while(|id| held.hold_on(**id).is_none())
                .count()];
        }
        self.free.retain(|candidate| listed.contains(&candidate.id));
        if self.ranked {
            self.free
                .sort_by_key(|candidate| listed.iter().position(|&id| id == candidate.id));
        }
        Ok(())
    }

    /// Refuses `tasks` if they cannot all be served.
    pub(super) fn must_serve(&self, context: Context, tasks: usize) -> Result<(), Reason> {
        let Context { topology, held, .. } = context;
        if self.serves(context, &Vec::from_iter(0..self.free.len()), tasks) {
            return Ok(());
        }
        let present = || self.class.on(topology);
        Err(Reason::TooFewDevices {
            class: self.class,
            tasks: tasks as u32,
            each: self.each as u32,
            available: self.free.len() as u32,
            held: present().filter(|&id| held.hold_on(id).is_some()).count() as u32,
            present: present().count() as u32,
        })
    }

    /// For each task, the `open` devices that it had and keeps; and how many tasks have each device.
    pub(super) fn kept(
        &self,
        context: Context,
        open: &[usize],
        tasks: usize,
    ) -> (Vec<Vec<usize>>, Vec<usize>) {
        let mut kept = vec![Vec::new(); tasks];
        let mut users: Vec<usize> = self.free.iter().map(|device| device.users).collect();
        for (own, before) in kept.iter_mut().zip(context.before) {
            for had in &before.devices {
                let device = open
                    .iter()
                    .copied()
                    .find(|&device| self.free[device].id == had.id());
                let may_keep = |&device: &usize| {
                    let shares = context.job.share_devices || self.free[device].fabric;
                    own.len() < self.each && (users[device] == 0 || shares)
                };
                if let Some(device) = device.filter(may_keep) {
                    users[device] += 1;
                    own.push(device);
                }
            }
        }
        (kept, users)
    }

    /// Takes from a pool so many devices that lie side by side, with the fewest bridges between them.
    pub(super) fn take_neighbours(&self, pool: &mut Vec<usize>, count: usize) -> Vec<usize> {
        let bridges = |&first: &usize| {
            let (first, last) = (&self.free[pool[first]], &self.free[pool[first + count - 1]]);
            first.device.bridges_to(last.device).unwrap_or(usize::MAX)
        };
        let starts = (0..=pool.len() - count).take_while(|_| count > 1);
        let first = starts.min_by_key(bridges).unwrap_or(0);
        pool.drain(first..first + count).collect()
    }
}
