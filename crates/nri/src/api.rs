//! The NRI messages that the plugin uses, with only the fields that it needs. The field numbers are
//! those of `pkg/api/api.proto` in containerd/nri. Messages with the same fields share a type.

#![allow(missing_docs)]

use std::collections::BTreeMap;

use prost::Message;

pub const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";

pub mod event {
    pub const STOP_POD: i32 = 2;
    pub const REMOVE_POD: i32 = 3;
    pub const CREATE_CONTAINER: i32 = 4;
    pub const POST_START_CONTAINER: i32 = 7;
    pub const UPDATE_CONTAINER: i32 = 8;
    pub const STOP_CONTAINER: i32 = 10;
}

pub mod state {
    pub const RUNNING: i32 = 3;
    pub const STOPPED: i32 = 4;
}

#[derive(Clone, PartialEq, Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Two digits. The runtime calls plugins in this order.
    #[prost(string, tag = "2")]
    pub index: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Subscription {
    /// Event `n` is bit `n - 1`.
    #[prost(int32, tag = "2")]
    pub events: i32,
}

/// The request of `Synchronize`.
#[derive(Clone, PartialEq, Message)]
pub struct SynchronizeRequest {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<Pod>,
    #[prost(message, repeated, tag = "2")]
    pub containers: Vec<Container>,
    /// Whether another part follows.
    #[prost(bool, tag = "3")]
    pub more: bool,
}

/// The request of every call about one pod or container.
#[derive(Clone, PartialEq, Message)]
pub struct ContainerRequest {
    #[prost(message, required, tag = "1")]
    pub pod: Pod,
    #[prost(message, required, tag = "2")]
    pub container: Container,
    /// What `UpdateContainer` is to change.
    #[prost(message, required, tag = "3")]
    pub resources: Resources,
}

#[derive(Clone, PartialEq, Message)]
pub struct StateChange {
    #[prost(int32, tag = "1")]
    pub event: i32,
    #[prost(message, required, tag = "2")]
    pub pod: Pod,
    #[prost(message, required, tag = "3")]
    pub container: Container,
}

/// The reply to `CreateContainer`.
#[derive(Clone, PartialEq, Message)]
pub struct CreateContainerResponse {
    #[prost(message, required, tag = "1")]
    pub adjustment: Adjustment,
    #[prost(message, repeated, tag = "2")]
    pub updates: Vec<Update>,
}

/// The reply to `Synchronize`, `UpdateContainer` and `StopContainer`.
#[derive(Clone, PartialEq, Message)]
pub struct Updates {
    #[prost(message, repeated, tag = "1")]
    pub updates: Vec<Update>,
    /// Asks for the next part of a [`SynchronizeRequest`].
    #[prost(bool, tag = "2")]
    pub more: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Pod {
    /// The id of the sandbox.
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, required, tag = "8")]
    pub linux: LinuxPod,
    /// 0 once the sandbox has stopped.
    #[prost(uint32, tag = "9")]
    pub pid: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct LinuxPod {
    /// What the whole pod asked for when its sandbox was made.
    #[prost(message, required, tag = "2")]
    pub resources: Resources,
    /// The cgroup of the pod.
    #[prost(string, tag = "3")]
    pub cgroup_parent: String,
    /// The cgroup of the sandbox.
    #[prost(string, tag = "4")]
    pub cgroups_path: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub pod_id: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(int32, tag = "4")]
    pub state: i32,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    /// Bytes, since one value that is not UTF-8 must not make a whole listing unreadable.
    #[prost(bytes = "vec", repeated, tag = "8")]
    pub env: Vec<Vec<u8>>,
    #[prost(message, required, tag = "11")]
    pub linux: LinuxContainer,
    #[prost(message, repeated, tag = "20")]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LinuxContainer {
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<DeviceNode>,
    #[prost(message, required, tag = "3")]
    pub resources: Resources,
    #[prost(string, tag = "5")]
    pub cgroups_path: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeviceNode {
    #[prost(string, tag = "1")]
    pub path: String,
    /// `c` for a character device.
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(int64, tag = "3")]
    pub major: i64,
    #[prost(int64, tag = "4")]
    pub minor: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct CdiDevice {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Resources {
    #[prost(message, optional, tag = "1")]
    pub memory: Option<Memory>,
    #[prost(message, optional, tag = "2")]
    pub cpu: Option<Cpu>,
    #[prost(message, repeated, tag = "3")]
    pub huge_pages: Vec<HugePageLimit>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Memory {
    #[prost(message, optional, tag = "1")]
    pub limit: Option<Number>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Cpu {
    #[prost(message, optional, tag = "1")]
    pub shares: Option<Number>,
    #[prost(message, optional, tag = "2")]
    pub quota: Option<Number>,
    #[prost(message, optional, tag = "3")]
    pub period: Option<Number>,
    #[prost(string, tag = "6")]
    pub cpus: String,
    #[prost(string, tag = "7")]
    pub mems: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct HugePageLimit {
    /// Such as `2MB`.
    #[prost(string, tag = "1")]
    pub page_size: String,
    #[prost(uint64, tag = "2")]
    pub limit: u64,
}

/// `OptionalInt64`, and `OptionalUInt64`, which is encoded alike.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Number {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

impl Number {
    /// The value of a field, unless it is absent or 0. The CRI sends 0 for a field that is not set.
    pub fn of(field: Option<Self>) -> Option<i64> {
        field.map(|number| number.value).filter(|&value| value != 0)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Adjustment {
    #[prost(message, repeated, tag = "4")]
    pub env: Vec<Variable>,
    #[prost(message, optional, tag = "6")]
    pub linux: Option<LinuxAdjustment>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Variable {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct LinuxAdjustment {
    #[prost(message, optional, tag = "2")]
    pub resources: Option<Resources>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Update {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(message, required, tag = "2")]
    pub linux: LinuxUpdate,
    #[prost(bool, tag = "3")]
    pub ignore_failure: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct LinuxUpdate {
    #[prost(message, required, tag = "1")]
    pub resources: Resources,
}
