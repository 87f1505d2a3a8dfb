//! Lists the GPUs or NICs that a job may use: those that are up, visible to it and not held by
//! another job. The rest of the solver names a device by its index in this list.

use std::borrow::Cow;
use std::cmp::Reverse;

use pinfold_topo_model::{CpuId, CpuSet, Device, GpuPartition, Level, PciAddress, Topology};

use super::scope::resolve;
use super::{Context, binding, distribution, tree};
use crate::ledger::Hold;
use crate::{AssignedDevice, DeviceClass, DeviceId, GpuVisibility, Reason};

/// A NIC, a GPU or a partition of a GPU that a task can get.
pub(super) struct FreeDevice<'a> {
    pub(super) id: DeviceId,
    pub(super) device: &'a Device,
    pub(super) local_cpus: Cow<'a, CpuSet>,
    /// The first of `local_cpus` in logical order. It stands for the device's position.
    pub(super) first_cpu: CpuId,
    /// Whether it is a fabric NIC. Tasks and jobs share those even without `share_devices`.
    pub(super) fabric: bool,
    /// How many tasks of other jobs share it.
    pub(super) users: usize,
}

impl FreeDevice<'_> {
    pub(super) fn assigned(&self) -> AssignedDevice {
        AssignedDevice {
            pci: self.id.pci,
            kind: self.device.kind,
            partition: self.id.partition,
            fabric: self.fabric,
        }
    }
}

/// How far a device is from `cpus`, which include `first`: the NUMA distance, whether the node
/// differs, and whether the package differs.
pub(super) fn remoteness(
    topology: &Topology,
    cpus: &CpuSet,
    first: CpuId,
    device: &FreeDevice,
) -> (u32, bool, bool) {
    let is_far = device.local_cpus.is_disjoint(cpus);
    let to = if is_far { device.first_cpu } else { first };
    let nodes = tree::node_of(topology, first).zip(tree::node_of(topology, to));
    let apart = |level| topology.index_of(level, first) != topology.index_of(level, to);
    let distance = nodes.and_then(|(from, to)| topology.distance(from, to));
    let distance = distance.unwrap_or(0);
    (distance, apart(Level::Numa), apart(Level::Package))
}

/// Spreads `uses` more users over devices as evenly as possible, at most `max_added` on each.
/// Returns the users of the busiest device that gets some, and how many devices reach that number.
pub(super) fn balanced_load(
    users: impl Iterator<Item = usize> + Clone,
    uses: usize,
    max_added: usize,
) -> (usize, usize) {
    let room = |load: usize| -> usize {
        let added = |users| load.saturating_sub(users).min(max_added);
        users.clone().map(added).sum()
    };
    let limit = users.clone().max().unwrap_or(0) + max_added;
    let load = (1..=limit).find(|&load| room(load) >= uses);
    let load = load.unwrap_or(limit);
    (load, uses.saturating_sub(room(load - 1)))
}

/// The devices of one class that are visible and free.
pub(super) struct Inventory<'a> {
    pub(super) class: DeviceClass,
    pub(super) per_task: usize,
    /// Sorted by position in the machine or, with `in_rank_order`, in the order of the GPU runtime.
    pub(super) free: Vec<FreeDevice<'a>>,
    /// Whether rank 0 must get the first devices, rank 1 the next, and so on.
    pub(super) in_rank_order: bool,
}

/// The CPUs that are local to a device. The job's `device_near` overrides the topology.
pub(super) fn local_cpus<'a>(
    context: Context<'a>,
    pci: PciAddress,
) -> Result<Cow<'a, CpuSet>, Reason> {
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
            let cores = binding::domains_around(context.topology, Level::Core, &cpus);
            Ok(Cow::Owned(cores))
        }
        None => Ok(Cow::Borrowed(&devices[index].cpus)),
    }
}

impl<'a> Inventory<'a> {
    /// `None` if the job asks for none of the class.
    pub(super) fn new(context: Context<'a>, class: DeviceClass) -> Result<Option<Self>, Reason> {
        let Context { topology, job, .. } = context;
        let Some(each) = class.per_task(job) else {
            return Ok(None);
        };
        job.device_near
            .keys()
            .try_for_each(|&pci| local_cpus(context, pci).map(drop))?;
        // CUDA may use only a task's first MIG instance, so a task with several GPUs gets none of
        // those.
        let can_assign = |device: &Device, part: usize| {
            let partition = device.partitions.get(part);
            each == 1 || !partition.is_some_and(GpuPartition::is_mig_instance)
        };
        let mut free: Vec<FreeDevice> = Vec::new();
        let devices = topology.devices().ok_or(Reason::DevicesUnknown)?;
        for device in devices.iter().filter(|device| !device.down) {
            let ids = class.ids(device).zip(0..);
            for (id, _) in ids.filter(|&(_, part)| can_assign(device, part)) {
                let local_cpus = local_cpus(context, id.pci)?;
                let previous = free.last().filter(|last| last.local_cpus == local_cpus);
                free.push(FreeDevice {
                    id,
                    device,
                    first_cpu: match previous {
                        Some(previous) => previous.first_cpu,
                        None => distribution::first_cpu(topology, &local_cpus),
                    },
                    local_cpus,
                    fabric: class == DeviceClass::Nic && device.is_fabric(),
                    users: 0,
                });
            }
        }
        // A fabric NIC is better than a plain one at any distance and with any number of users.
        if free.iter().filter(|nic| nic.fabric).count() >= each as usize {
            free.retain(|nic| nic.fabric);
        }
        free.sort_by_key(|device| topology.position(device.first_cpu));

        let mut inventory = Self {
            class,
            per_task: each as usize,
            free,
            in_rank_order: false,
        };
        if class == DeviceClass::Gpu {
            inventory.apply_gpu_order(context)?;
        }
        inventory.remove_held(context);
        Ok(Some(inventory))
    }

    /// Removes the devices that other jobs hold, unless this job can share them.
    fn remove_held(&mut self, Context { job, held, .. }: Context) {
        self.free
            .retain_mut(|device| match held.hold_on(device.id) {
                None => true,
                Some(Hold::Shared(tasks)) => {
                    device.users = tasks;
                    job.share_devices || device.fabric
                }
                Some(Hold::Exclusive) => false,
            });
    }

    /// With `share_devices`, narrows `eligible` to the GPUs with the fewest users, plus those that
    /// the job had before a resize.
    pub(super) fn keep_least_used(&self, context: Context, eligible: &mut Vec<usize>) {
        if self.class != DeviceClass::Gpu || !context.job.share_devices {
            return;
        }
        let mut users: Vec<usize> = eligible.iter().map(|&gpu| self.free[gpu].users).collect();
        users.sort_unstable();
        let most = users.get(self.per_task - 1).copied().unwrap_or(usize::MAX);
        let own = context.old_tasks.iter().flat_map(|task| &task.devices);
        eligible.retain(|&gpu| {
            let FreeDevice { users, id, .. } = self.free[gpu];
            users <= most || own.clone().any(|own| own.id() == id)
        });
    }

    /// Groups the `eligible` devices by model, the largest group first.
    pub(super) fn by_model(&self, eligible: &[usize]) -> Vec<Vec<usize>> {
        let model = |device: usize| {
            let device = self.free[device].device;
            (&device.vendor, &device.product)
        };
        let mut models: Vec<Vec<usize>> = Vec::new();
        for &device in eligible {
            let is_same = |alike: &&mut Vec<usize>| model(alike[0]) == model(device);
            match models.iter_mut().find(is_same) {
                Some(alike) => alike.push(device),
                None => models.push(vec![device]),
            }
        }
        models.sort_by_key(|alike| Reverse(alike.len()));
        models
    }

    /// Whether the `eligible` devices are enough for `tasks`.
    pub(super) fn are_enough(&self, context: Context, eligible: &[usize], tasks: usize) -> bool {
        let is_fabric = |&&device: &&usize| self.free[device].fabric;
        let fabric = eligible.iter().filter(is_fabric).count();
        let exclusive = if context.job.share_devices { 1 } else { tasks };
        self.per_task.saturating_sub(fabric) * exclusive <= eligible.len() - fabric
    }

    /// Applies `gpu_list` and `gpu_visibility`, which can hide GPUs and fix which rank gets which.
    fn apply_gpu_order(&mut self, context: Context) -> Result<(), Reason> {
        let (topology, job, held) = (context.topology, context.job, context.held);
        let all_visible = job.gpu_visibility == Some(GpuVisibility::All);
        if job.gpu_list.is_none() && !all_visible {
            return Ok(());
        }
        let runtime_order: Vec<DeviceId> = DeviceId::gpus(topology).map(|(id, _)| id).collect();
        let mut listed = job.gpu_list.as_deref().unwrap_or(&runtime_order);
        let position = |&device| {
            let position = runtime_order.iter().position(|&id| id == device);
            let key = "gpu_list".into();
            position.ok_or(Reason::NoSuchDevice { key, device })
        };
        let positions: Vec<usize> = listed.iter().map(position).collect::<Result<_, _>>()?;
        self.in_rank_order = !positions.is_sorted() || all_visible;
        if all_visible {
            // Rank r must get the runtime's GPU r, so the list ends at the first GPU that is held.
            let free = listed.iter().take_while(|&&id| held.hold_on(id).is_none());
            listed = &listed[..free.count()];
        }
        self.free.retain(|gpu| listed.contains(&gpu.id));
        if self.in_rank_order {
            self.free
                .sort_by_key(|gpu| listed.iter().position(|&id| id == gpu.id));
        }
        Ok(())
    }

    /// Refuses the job if there are too few devices for `tasks`.
    pub(super) fn require_enough(&self, context: Context, tasks: usize) -> Result<(), Reason> {
        let Context { topology, held, .. } = context;
        if self.are_enough(context, &Vec::from_iter(0..self.free.len()), tasks) {
            return Ok(());
        }
        let present = || self.class.on(topology);
        Err(Reason::TooFewDevices {
            class: self.class,
            tasks: tasks as u32,
            each: self.per_task as u32,
            available: self.free.len() as u32,
            held: present().filter(|&id| held.hold_on(id).is_some()).count() as u32,
            present: present().count() as u32,
        })
    }

    /// For each task, the `eligible` devices that it keeps in a resize. Also returns each device's
    /// number of users, counting those tasks.
    pub(super) fn kept(
        &self,
        context: Context,
        eligible: &[usize],
        tasks: usize,
    ) -> (Vec<Vec<usize>>, Vec<usize>) {
        let mut kept = vec![Vec::new(); tasks];
        let mut users: Vec<usize> = self.free.iter().map(|device| device.users).collect();
        for (own, before) in kept.iter_mut().zip(context.old_tasks) {
            for old in &before.devices {
                let is_old = |&device: &usize| self.free[device].id == old.id();
                let device = eligible.iter().copied().find(is_old);
                let may_keep = |&device: &usize| {
                    let shares = context.job.share_devices || self.free[device].fabric;
                    own.len() < self.per_task && (users[device] == 0 || shares)
                };
                if let Some(device) = device.filter(may_keep) {
                    users[device] += 1;
                    own.push(device);
                }
            }
        }
        (kept, users)
    }

    /// Removes and returns the `count` adjacent devices of `from` that have the fewest PCIe bridges
    /// between the first and the last.
    pub(super) fn take_neighbours(&self, from: &mut Vec<usize>, count: usize) -> Vec<usize> {
        let bridges = |&first: &usize| {
            let (first, last) = (&self.free[from[first]], &self.free[from[first + count - 1]]);
            first.device.bridges_to(last.device).unwrap_or(usize::MAX)
        };
        let starts = (0..=from.len() - count).take_while(|_| count > 1);
        let first = starts.min_by_key(bridges).unwrap_or(0);
        from.drain(first..first + count).collect()
    }
}
