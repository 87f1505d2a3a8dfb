//! One connection to the runtime: registers, and turns each call into an event of the [`Node`].
//!
//! Updates are sent only in replies. Before NRI's fix of July 2026, containerd deadlocks if a
//! plugin calls `UpdateContainers` during any container's event. Changes that cannot wait for a
//! reply are written to the cgroups directly.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use prost::Message;

use crate::api::{self, event};
use crate::wire::{Body, Link, Packet, Request, Response, Status, TO_RUNTIME};
use crate::{Locate, Node};

/// The runtime calls plugins in this order. A late position lets this plugin see the devices that
/// others add.
const INDEX: &str = "90";
const EVENTS: [i32; 6] = [
    event::STOP_POD,
    event::REMOVE_POD,
    event::CREATE_CONTAINER,
    event::POST_START_CONTAINER,
    event::UPDATE_CONTAINER,
    event::STOP_CONTAINER,
];
const FAILED_PRECONDITION: i32 = 9;
const UNIMPLEMENTED: i32 = 12;

pub(crate) fn lock(node: &Mutex<Node>) -> MutexGuard<'_, Node> {
    node.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Answers the runtime on `socket`, and calls `answered` after each answer.
///
/// # Errors
/// It returns only when the connection fails or is closed.
pub fn serve(
    socket: impl Read + Write,
    node: &Mutex<Node>,
    locate: Locate,
    mut answered: impl FnMut(),
) -> io::Result<Infallible> {
    let mut link = Link::new(socket);
    let registration = api::Registration {
        name: "pinfold".into(),
        index: INDEX.into(),
    };
    link.send(&Packet {
        connection: TO_RUNTIME,
        stream: 1,
        body: Body::Request(Request {
            service: api::RUNTIME_SERVICE.into(),
            method: "RegisterPlugin".into(),
            payload: registration.encode_to_vec(),
        }),
    })?;
    let mut listing = api::SynchronizeRequest::default();
    loop {
        // The reply to the registration can come after the runtime's first call.
        let mut packet = link.receive()?;
        let request = match packet.body {
            Body::Request(request) => request,
            Body::Response(Response { status, .. }) if status.code == 0 => continue,
            Body::Response(Response { status, .. }) => {
                let refusal = format!("the runtime refuses the plugin: {}", status.message);
                return Err(io::Error::other(refusal));
            }
        };
        let mut response = Response::default();
        match answer(&request, &mut listing, &mut lock(node), locate) {
            Ok(payload) => response.payload = payload,
            Err(status) => response.status = status,
        }
        packet.body = Body::Response(response);
        link.send(&packet)?;
        answered();
    }
}

/// Handles one call, and returns the reply. `listing` gathers the parts of a large `Synchronize`.
fn answer(
    request: &Request,
    listing: &mut api::SynchronizeRequest,
    node: &mut Node,
    locate: Locate,
) -> Result<Vec<u8>, Status> {
    let updates = |updates, more| api::Updates { updates, more }.encode_to_vec();
    let subject = || argument::<api::ContainerRequest>(request);
    Ok(match request.method.as_str() {
        "Configure" => {
            let events = EVENTS.iter().map(|event| 1 << (event - 1)).sum();
            api::Subscription { events }.encode_to_vec()
        }
        "Synchronize" => {
            let part: api::SynchronizeRequest = argument(request)?;
            listing.pods.extend(part.pods);
            listing.containers.extend(part.containers);
            if part.more {
                return Ok(updates(Vec::new(), true));
            }
            let whole = mem::take(listing);
            node.synchronize(&whole.pods, &whole.containers, locate);
            updates(node.take_updates(), false)
        }
        "CreateContainer" => {
            let api::ContainerRequest { pod, container, .. } = subject()?;
            let created = api::CreateContainerResponse {
                adjustment: node.create(&pod, &container, locate).map_err(refused)?,
                updates: node.take_updates(),
            };
            created.encode_to_vec()
        }
        "UpdateContainer" => {
            let subject = subject()?;
            node.resize(&subject.pod, &subject.container, &subject.resources, locate)
                .map_err(refused)?;
            updates(node.take_updates(), false)
        }
        "StopContainer" => {
            node.stop(&subject()?.container);
            updates(node.take_updates(), false)
        }
        "StateChange" => {
            let change: api::StateChange = argument(request)?;
            match change.event {
                event::STOP_POD | event::REMOVE_POD => node.stop_pod(&change.pod.id),
                event::POST_START_CONTAINER => node.started(&change.pod, &change.container, locate),
                _ => {}
            }
            Vec::new()
        }
        "Shutdown" => Vec::new(),
        // Newer runtimes first try a separate method for each event. On this error they fall back
        // to `StateChange`.
        method => {
            return Err(Status {
                code: UNIMPLEMENTED,
                message: format!("pinfold has no method {method:?}"),
            });
        }
    })
}

fn argument<T: Message + Default>(request: &Request) -> Result<T, Status> {
    T::decode(&request.payload[..]).map_err(|error| refused(error.to_string()))
}

fn refused(reason: String) -> Status {
    Status {
        code: FAILED_PRECONDITION,
        message: format!("pinfold: {reason}"),
    }
}
