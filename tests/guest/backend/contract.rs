use std::sync::Arc;

use pinfold::Linux;
use pinfold::contract::{self, Reach, Verdict};

use super::is_v2;

#[test]
pub(super) fn linux_keeps_the_contract() {
    let other_version = Verdict::Needs(if is_v2() {
        "cgroup version 1"
    } else {
        "cgroup version 2"
    });
    let mut verdicts = contract::run(Arc::new(Linux::new()), Reach::WholeMachine);
    verdicts.retain(|(_, verdict)| *verdict != Verdict::Passed && *verdict != other_version);
    assert!(verdicts.is_empty(), "{verdicts:#?}");
}
