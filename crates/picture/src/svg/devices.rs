//! A badge for each device. Many unassigned devices of one category share a badge.

use std::collections::BTreeMap;

use pinfold_placement::{DeviceId, Task};
use pinfold_topo_model::{Device, DeviceKind};

use super::tile::{Paint, Tile, WHITE};
use super::{Scene, badge};
use crate::occupancy::Owners;
use crate::words::{address, name};

const PLAIN: Paint = Paint::new(WHITE, "#aab1bc");

/// The categories of device, in the order in which they are drawn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    Gpu,
    HiddenGpu,
    Nic,
    Accelerator,
    Nvme,
    Display,
}

impl Category {
    fn of(device: &Device) -> Self {
        match device.kind {
            _ if device.computes() => Self::Gpu,
            _ if device.hidden => Self::HiddenGpu,
            DeviceKind::Gpu => Self::Display,
            DeviceKind::Nic => Self::Nic,
            DeviceKind::Storage => Self::Nvme,
            _ => Self::Accelerator,
        }
    }

    /// Its name, the most unassigned devices that get a badge each, and its colours in a picture
    /// without a plan.
    fn style(self) -> (&'static str, usize, Paint) {
        match self {
            Self::Gpu => ("GPU", 32, Paint::new("#d9f2e0", "#4d9a68")),
            Self::Nic => ("NIC", 6, Paint::new("#fdeccf", "#cf9b45")),
            Self::HiddenGpu => ("Hidden GPU", 8, PLAIN),
            Self::Accelerator => ("Accelerator", 2, PLAIN),
            Self::Nvme => ("NVMe", 2, PLAIN),
            Self::Display => ("Display", 2, PLAIN),
        }
    }
}

pub(super) fn badges(scene: &Scene, devices: &[&Device]) -> Vec<Tile> {
    let mut categories: BTreeMap<Category, Vec<(DeviceId, &Device)>> = BTreeMap::new();
    for &device in devices {
        categories
            .entry(Category::of(device))
            .or_default()
            .extend(device.ids().map(|id| (id, device)));
    }
    let mut users: BTreeMap<DeviceId, Vec<&Task>> = BTreeMap::new();
    for task in scene
        .pattern
        .filter(|_| !devices.is_empty())
        .iter()
        .flat_map(|pattern| pattern.tasks.iter().copied())
    {
        for device in &task.devices {
            users.entry(device.id()).or_default().push(task);
        }
    }

    let mut badges = Vec::new();
    for (category, members) in categories {
        let (noun, max_listed, paint) = category.style();
        let paint = if scene.pattern.is_some() {
            PLAIN
        } else {
            paint
        };
        let is_free = |&&(id, _): &&(DeviceId, &Device)| !users.contains_key(&id);
        let free: Vec<_> = members.iter().filter(is_free).collect();
        let folded = free.len() > max_listed;
        for &(id, device) in members.iter().filter(|member| !(folded && is_free(member))) {
            let owners = users
                .get(&id)
                .and_then(|tasks| Owners::new(tasks.iter().copied()));
            let (title, detail) = describe(scene, noun, id, device);
            badges.push(badge(&title, &detail, owners.as_ref(), paint));
        }
        if folded {
            let from = format!("from {}", address(scene.topology, free[0].0));
            badges.push(badge(
                &format!("{} × {noun}", free.len()),
                &from,
                None,
                paint,
            ));
        }
    }
    badges
}

fn describe(scene: &Scene, noun: &str, id: DeviceId, device: &Device) -> (String, String) {
    let (title, names) = match scene.gpus.index(id) {
        Some(index) => (
            format!("{noun} {index}"),
            Vec::from_iter(scene.gpus.model(id)),
        ),
        None => {
            let names = device.names.iter().take(2).map(|own| name(own));
            (noun.to_owned(), names.collect())
        }
    };
    (
        title,
        [vec![address(scene.topology, id)], names]
            .concat()
            .join(" "),
    )
}
