//! The SVG pictures, read back as a viewer would.

use std::collections::BTreeSet;

use pinfold::picture::{machine_svg, plan_svg};
use pinfold::{Cluster, Host, JobSpec, Topology};
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, escape};

use super::{fixtures, in_repository, jobs, machine_with_an_odd_name, plan};
use crate::support::{Finish, pinfold};

/// Left, top, right and bottom.
type Bounds = [f64; 4];

#[derive(Default)]
struct Picture {
    elements: BTreeSet<String>,
    /// The first is the page.
    boxes: Vec<Bounds>,
    texts: Vec<String>,
}

fn attribute(element: &BytesStart, name: &str) -> Option<String> {
    let value = element.try_get_attribute(name).unwrap()?.value;
    Some(value.into_owned())
}

impl Picture {
    fn read(svg: &str) -> Self {
        let (mut reader, mut picture) = (Reader::from_str(svg), Self::default());
        let (mut origins, mut text) = (vec![[0.0; 2]], String::new());
        loop {
            let [x, y] = origins[origins.len() - 1];
            match reader.read_event().unwrap() {
                Event::Start(start) if start.name().0 == "defs" => {
                    _ = reader.read_to_end(start.name()).unwrap()
                }
                Event::Start(start) => {
                    picture.elements.insert(start.name().0.to_owned());
                    let shift =
                        attribute(&start, "transform").unwrap_or("translate(0 0)".to_owned());
                    let (dx, dy) = shift["translate(".len()..shift.len() - 1]
                        .split_once(' ')
                        .unwrap();
                    origins.push([
                        x + dx.parse::<f64>().unwrap(),
                        y + dy.parse::<f64>().unwrap(),
                    ]);
                }
                Event::End(end) => {
                    origins.pop();
                    if let "text" | "title" = end.name().0 {
                        picture.texts.push(
                            escape::unescape(text.trim())
                                .unwrap()
                                .replace('\u{a0}', " "),
                        );
                        text.clear();
                    }
                }
                Event::Empty(rect) => {
                    assert_eq!(rect.name().0, "rect");
                    let [left, top, width, height] = ["x", "y", "width", "height"].map(|name| {
                        attribute(&rect, name).map_or(0.0, |value| value.parse().unwrap())
                    });
                    picture
                        .boxes
                        .push([x + left, y + top, x + left + width, y + top + height]);
                }
                Event::Text(part) => text += &part,
                Event::GeneralRef(name) => text += &format!("&{};", &*name),
                Event::Eof => return picture,
                other => panic!("{other:?}"),
            }
        }
    }

    #[track_caller]
    fn says(&self, texts: &[&str]) {
        for text in texts {
            assert!(
                self.texts.iter().any(|own| own == text),
                "no {text:?} in {:?}",
                self.texts
            );
        }
    }

    /// Requires every CPU and node, and that any two boxes are apart or one inside the other.
    #[track_caller]
    fn shows(&self, machine: &Topology) {
        let texts = BTreeSet::from_iter(self.texts.iter().map(String::as_str));
        assert!(
            machine
                .cpus()
                .iter()
                .all(|cpu| texts.contains(&*cpu.to_string()))
        );
        for node in machine.nodes() {
            let name = format!("Node {} ", node.id);
            assert!(
                texts
                    .iter()
                    .any(|text| format!("{text} ").starts_with(&name)),
                "{name}"
            );
        }
        let holds =
            |a: &Bounds, b: &Bounds| a[0] <= b[0] && a[1] <= b[1] && b[2] <= a[2] && b[3] <= a[3];
        assert!(self.boxes.iter().all(|inner| holds(&self.boxes[0], inner)));
        let mut boxes = self.boxes.clone();
        boxes.sort_by(|a, b| a[1].total_cmp(&b[1]));
        for (index, a) in boxes.iter().enumerate() {
            for b in boxes[index + 1..].iter().take_while(|b| b[1] < a[3]) {
                assert!(
                    a[2] <= b[0] || b[2] <= a[0] || holds(a, b) || holds(b, a),
                    "{a:?} cuts {b:?}"
                );
            }
        }
    }
}

#[test]
fn every_fixture_is_drawn_whole_and_nothing_overlaps() {
    for machine in fixtures() {
        Picture::read(&machine_svg(&machine)).shows(&machine);
        let jobs = jobs().into_iter().take(if machine.cpus().len() > 256 {
            2
        } else {
            usize::MAX
        });
        for plan in jobs.filter_map(|job| pinfold::plan(&machine, &job).ok()) {
            Picture::read(&plan_svg(&plan.overview(&machine))).shows(&machine);
        }
    }
}

#[test]
fn levels_nest_in_any_order() {
    for text in [
        "pu:1",
        "numa:2 pack:3 core:2 pu:2",
        "l3:2 pack:2 die:2 l2:2 core:2 pu:1",
        "core:2 numa:2 pu:1",
    ] {
        let machine = Topology::from_synthetic(text).unwrap();
        Picture::read(&machine_svg(&machine)).shows(&machine);
    }
}

#[test]
fn a_machine_has_its_caches_core_kinds_memory_and_devices() {
    let topo = |machine: &str| {
        let source = format!("fixtures/machines/{machine}");
        Picture::read(&pinfold(["topo", "--format=svg", "-t", &source]).succeeds())
    };
    let laptop = [
        "Package 0",
        "Node 0 32GiB",
        "L3 18MiB",
        "L2 2MiB",
        "fast",
        "slow",
        "GPU 0",
        "02:00.0 nvme0",
    ];
    topo("laptop-hybrid.json").says(&laptop);
    topo("gpu4-switched.json").says(&[
        "GPU 2",
        "93:00.0 NVIDIA",
        "94:00.0 ib2 mlx5_2",
        "Distances between nodes",
    ]);
    topo("isolated.json").says(&["isolated"]);
    topo("container.json").says(&["not allowed"]);
}

#[test]
fn a_plan_has_its_tasks_idle_and_reserved_cpus_and_arenas() {
    let flags = "--format svg --gpus 1 -c 3 --reserve core:0 --role io=1 --arenas 8G";
    let picture = Picture::read(&plan("gpu4-switched.json", flags).succeeds());
    picture.says(&[
        "rank 3",
        "GPU 3 rank 3",
        "Arena 4GiB",
        "ranks 2-3",
        "idle",
        "reserved",
        "role io",
    ]);
}

#[test]
fn devices_are_drawn_though_the_job_asks_for_none() {
    Picture::read(&plan("gpu4-switched.json", "--format svg -n 2").succeeds()).says(&["GPU 0"]);
}

#[test]
fn names_stay_text() {
    let cluster = Cluster::new(
        vec![machine_with_an_odd_name()],
        vec![Host::new("</text><script>")],
    )
    .unwrap();
    let plan = pinfold::plan(&cluster, &JobSpec::parse("nics = 1").unwrap()).unwrap();
    let picture = Picture::read(&plan_svg(&plan.overview(&cluster)));
    picture.says(&["</text><script>: 1 task", r#"01:00.0 <b>&"?[2J????é"#]);
    assert_eq!(
        Vec::from_iter(&picture.elements),
        ["g", "svg", "text", "title", "tspan"]
    );
}

#[test]
fn the_pictures_in_the_docs_are_current() {
    let arenas = " -c 3 --reserve core:0 --memory 48G --arenas 64G";
    assert_current("docs/readme.svg", "");
    assert_current("docs/plan.svg", arenas);
}

#[track_caller]
fn assert_current(picture: &str, more_flags: &str) {
    let flags = format!("--format svg --gpus 1 --nics 1{more_flags}");
    let svg = plan("gpu4-switched.json", &flags).succeeds();
    let path = in_repository(picture);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &svg).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == svg,
        "stale: run this test with UPDATE_DOCS=1"
    );
}
