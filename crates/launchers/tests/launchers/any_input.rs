//! On any machine, any flags give a refusal or a plan that passes the checker.

use std::sync::LazyLock;

use pinfold_placement::{Cluster, Host};
use pinfold_topo_model::Topology;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{fixture, planned};

static MACHINES: LazyLock<Vec<Topology>> = LazyLock::new(|| {
    let names = [
        "laptop-hybrid",
        "container",
        "offline-cpus",
        "sparse-nodes",
        "isolated",
        "gpu4-switched",
        "xeon-hbm",
    ];
    names.map(|name| fixture(&format!("{name}.json"))).into()
});

const SRUN: &str = "srun( -n[1-9][0-9]?)?( -N[12])?( -c[1-5])?( --ntasks-per-(node|socket|core)=[1-4])?( --threads-per-core=[12])?\
    ( -m (plane=2|(block|cyclic):(block|cyclic|fcyclic))(,Pack)?)?\
    ( --cpu-bind=(none|threads|cores|sockets|ldoms|rank|rank_ldom|m(ap|ask)_(cpu|ldom):[1-9],[1-9]))?\
    ( --mem-bind=(prefer,)?(local|rank|map_mem:0))?( --(core|thread)-spec=[1-3])?( --exact| -O)?\
    ( --(gpus|gpus-per-task|gpus-per-node|ntasks-per-gpu)=[1-3])?( --cpus-per-gpu=[1-5])?( --gpu-bind=(closest|none|(single|per_task|map_gpu|mask_gpu):[1-3]))?";
const MPIRUN: &str = "mpirun( -n [1-9][0-9]?)?\
    ( --map-by (slot|node|pe-list=[0-9],[0-9]|(ppr:[1-3]:)?(hwthread|core|l2cache|l3cache|numa|package))(:PE=[1-3])?(:SPAN|:ORDERED)?(:OVERSUBSCRIBE)?(:HWTCPUS)?)?\
    ( --bind-to (none|hwthread|core|l3cache|numa|package)(:overload-allowed)?)?( --rank-by (slot|node|fill|span))?";

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn odd_machines_get_valid_plans(first in select(&MACHINES[..]), second in select(&MACHINES[..]), line in prop_oneof![SRUN, MPIRUN]) {
        let hosts = Host::parse_file("a\nb machine=1").unwrap();
        let cluster = Cluster::new(vec![first, second], hosts).unwrap();
        if let Ok(plan) = planned(&cluster, &line, "") {
            prop_assert!(plan.tasks.iter().flat_map(|task| &task.cpus).all(|cpus| !cpus.is_empty()));
        }
    }
}
