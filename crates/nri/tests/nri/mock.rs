//! Pods and containers as kubelet describes them, and the runtime's end of NRI's socket. The
//! benchmark uses this file too.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use pinfold_nri::api::{self, Number};
use pinfold_nri::wire::{Body, Link, Packet, Request, Response, TO_PLUGIN, TO_RUNTIME};
use prost::Message;

/// Equal requests and limits.
pub(crate) fn resources(millicpus: i64, mib: i64) -> api::Resources {
    let number = |value| Some(Number { value });
    let cpu = api::Cpu {
        shares: number((millicpus * 1024 / 1000).clamp(2, 1 << 18)),
        quota: number(millicpus * 100),
        period: number(100_000),
        ..api::Cpu::default()
    };
    let limit = number(mib << 20);
    api::Resources {
        cpu: Some(cpu),
        memory: Some(api::Memory { limit }),
        huge_pages: Vec::new(),
    }
}

/// A Guaranteed pod.
pub(crate) fn pod(name: &str, millicpus: i64) -> api::Pod {
    let cgroup_parent = format!("/kubepods/pod{name}");
    api::Pod {
        id: name.into(),
        name: name.into(),
        namespace: "default".into(),
        pid: 1,
        linux: api::LinuxPod {
            resources: resources(millicpus, 0),
            cgroups_path: format!("{cgroup_parent}/sandbox"),
            cgroup_parent,
        },
        ..api::Pod::default()
    }
}

pub(crate) fn container(pod: &api::Pod, name: &str, millicpus: i64, mib: i64) -> api::Container {
    api::Container {
        id: format!("{}-{name}", pod.id),
        pod_id: pod.id.clone(),
        name: name.into(),
        state: api::state::RUNNING,
        linux: api::LinuxContainer {
            resources: resources(millicpus, mib),
            cgroups_path: format!("{}/{name}", pod.linux.cgroup_parent),
            devices: Vec::new(),
        },
        ..api::Container::default()
    }
}

/// A command for the plugin that touches nothing outside `directory`.
pub(crate) fn plugin(program: &Path, directory: &Path, machine: &str) -> Command {
    fs::create_dir_all(directory.join("cgroup")).unwrap();
    fs::write(directory.join("cgroup/cgroup.controllers"), "").unwrap();
    let mut command = Command::new(program);
    command.current_dir(directory).args(["-t", machine]);
    command.args(["--socket", "nri.sock", "--status-socket", "status.sock"]);
    command.args(["--cgroups", "cgroup", "--kubelet-dir", "."]);
    command
}

pub(crate) struct Runtime {
    link: Link<UnixStream>,
    stream: u32,
}

impl Runtime {
    /// Takes a plugin's registration, and configures it before replying to that.
    pub(crate) fn accept(listener: &UnixListener) -> Self {
        let (socket, _) = listener.accept().unwrap();
        let timeout = Some(Duration::from_secs(60));
        socket.set_read_timeout(timeout).unwrap();
        let mut link = Link::new(socket);
        let mut packet = link.receive().unwrap();
        let Body::Request(request) = &packet.body else {
            panic!("no registration: {packet:?}");
        };
        let call = (packet.connection, request.method.as_str());
        assert_eq!(call, (TO_RUNTIME, "RegisterPlugin"));

        let mut runtime = Self { link, stream: 1 };
        let subscription: api::Subscription = runtime.call("Configure", &()).unwrap();
        assert_eq!(subscription.events, 0b10_1100_1110);
        packet.body = Body::Response(Response::default());
        runtime.link.send(&packet).unwrap();
        runtime
    }

    pub(crate) fn call<T: Message + Default>(
        &mut self,
        method: &str,
        argument: &impl Message,
    ) -> Result<T, (i32, String)> {
        self.stream += 2;
        let packet = Packet {
            connection: TO_PLUGIN,
            stream: self.stream,
            body: Body::Request(Request {
                service: "nri.pkg.api.v1alpha1.Plugin".into(),
                method: method.into(),
                payload: argument.encode_to_vec(),
            }),
        };
        self.link.send(&packet).unwrap();
        let answer = self.link.receive().unwrap();
        assert_eq!((answer.connection, answer.stream), (TO_PLUGIN, self.stream));
        let Body::Response(Response { status, payload }) = answer.body else {
            panic!("the plugin made a call: {answer:?}");
        };
        match status.code {
            0 => Ok(T::decode(&payload[..]).unwrap()),
            code => Err((code, status.message)),
        }
    }

    pub(crate) fn create(
        &mut self,
        pod: &api::Pod,
        container: &api::Container,
    ) -> Result<api::CreateContainerResponse, (i32, String)> {
        self.call("CreateContainer", &subject(pod, container))
    }

    pub(crate) fn stop_pod(&mut self, pod: &api::Pod) {
        let change = api::StateChange {
            event: api::event::STOP_POD,
            pod: pod.clone(),
            ..api::StateChange::default()
        };
        self.call("StateChange", &change).unwrap()
    }
}

pub(crate) fn subject(pod: &api::Pod, container: &api::Container) -> api::ContainerRequest {
    api::ContainerRequest {
        pod: pod.clone(),
        container: container.clone(),
        ..api::ContainerRequest::default()
    }
}
