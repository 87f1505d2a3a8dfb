//! NRI's framing: two ttrpc connections on one socket.
//!
//! A frame starts with the number of its connection and its length, both big-endian 32-bit words.
//! The rest is the next bytes of that connection. Those bytes form ttrpc messages, each with a
//! header of ten bytes: length, stream, type and flags. The `ttrpc` crate needs a socket for each
//! connection, so it cannot be used here.

use std::io::{self, ErrorKind, Read, Write};

use prost::Message;

/// ttrpc's own limit.
const MAX_BYTES: usize = 4 << 20;
const HEADER: usize = 10;
/// The runtime reads a message's first frame into a buffer of this size, and fails if the frame is
/// larger. Later frames may have any size.
const FIRST_FRAME: usize = 4096;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;

/// The connection on which the runtime calls the plugin.
pub const TO_PLUGIN: u32 = 1;
/// The connection on which the plugin calls the runtime.
pub const TO_RUNTIME: u32 = 2;

/// A call.
#[derive(Clone, PartialEq, Message)]
pub struct Request {
    /// The service, with its package.
    #[prost(string, tag = "1")]
    pub service: String,
    /// The method.
    #[prost(string, tag = "2")]
    pub method: String,
    /// Its argument.
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
}

/// The answer to a call.
#[derive(Clone, PartialEq, Message)]
pub struct Response {
    /// Whether it failed.
    #[prost(message, required, tag = "1")]
    pub status: Status,
    /// Its result.
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}

/// Why a call failed.
#[derive(Clone, PartialEq, Message)]
pub struct Status {
    /// One of gRPC's codes; 0 for success.
    #[prost(int32, tag = "1")]
    pub code: i32,
    /// The reason in words.
    #[prost(string, tag = "2")]
    pub message: String,
}

/// One message of either connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    /// [`TO_PLUGIN`] or [`TO_RUNTIME`].
    pub connection: u32,
    /// An odd number that a response shares with its request.
    pub stream: u32,
    /// The message.
    pub body: Body,
}

/// A message.
#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// A call.
    Request(Request),
    /// Its answer.
    Response(Response),
}

/// Either end of NRI's socket.
pub struct Link<S> {
    socket: S,
    /// For each connection, the bytes that have arrived but do not yet make a whole message.
    unread: [Vec<u8>; 2],
}

impl<S: Read + Write> Link<S> {
    /// Takes over a socket on which nothing has been read.
    pub fn new(socket: S) -> Self {
        let unread = Default::default();
        Self { socket, unread }
    }

    /// Waits for the next whole message.
    ///
    /// # Errors
    /// If the socket closes or the peer breaks the protocol. The link is then of no more use.
    pub fn receive(&mut self) -> io::Result<Packet> {
        loop {
            for (unread, connection) in self.unread.iter_mut().zip(TO_PLUGIN..) {
                if let Some(packet) = take_packet(unread, connection)? {
                    return Ok(packet);
                }
            }
            let mut header = [0; 8];
            self.socket.read_exact(&mut header)?;
            let (connection, length) = (word(&header), word(&header[4..]) as usize);
            let unread = match connection {
                TO_PLUGIN | TO_RUNTIME => &mut self.unread[connection as usize - 1],
                _ => return Err(invalid(format!("a frame of connection {connection}"))),
            };
            if length > HEADER + MAX_BYTES {
                return Err(invalid(format!("a frame of {length} bytes")));
            }
            let start = unread.len();
            unread.resize(start + length, 0);
            self.socket.read_exact(&mut unread[start..])?;
        }
    }

    /// Sends a message.
    ///
    /// # Errors
    /// If the socket has closed.
    pub fn send(&mut self, packet: &Packet) -> io::Result<()> {
        let (kind, body) = match &packet.body {
            Body::Request(request) => (REQUEST, request.encode_to_vec()),
            Body::Response(response) => (RESPONSE, response.encode_to_vec()),
        };
        let length = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
        let stream = packet.stream.to_be_bytes();
        let message = [&length(&body)[..], &stream, &[kind, 0], &body].concat();
        let (first, rest) = message.split_at(message.len().min(FIRST_FRAME));
        let mut frames = Vec::with_capacity(message.len() + 16);
        for part in [first, rest].into_iter().filter(|part| !part.is_empty()) {
            frames.extend(packet.connection.to_be_bytes());
            frames.extend(length(part));
            frames.extend_from_slice(part);
        }
        self.socket.write_all(&frames)
    }
}

fn take_packet(unread: &mut Vec<u8>, connection: u32) -> io::Result<Option<Packet>> {
    let Some((header, rest)) = unread.split_first_chunk::<HEADER>() else {
        return Ok(None);
    };
    let (length, stream) = (word(header) as usize, word(&header[4..]));
    if length > MAX_BYTES {
        return Err(invalid(format!("a message of {length} bytes")));
    }
    let Some(body) = rest.get(..length) else {
        return Ok(None);
    };
    let body = match header[8] {
        REQUEST => Body::Request(Request::decode(body)?),
        RESPONSE => Body::Response(Response::decode(body)?),
        kind => return Err(invalid(format!("a message of type {kind}"))),
    };
    *unread = unread.split_off(HEADER + length);
    Ok(Some(Packet {
        connection,
        stream,
        body,
    }))
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(bytes.first_chunk().copied().unwrap_or_default())
}

fn invalid(what: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the peer sent {what}"))
}
