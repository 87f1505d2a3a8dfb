//! The framing, against bytes that are written out by hand.

use std::io::{Cursor, ErrorKind};

use pinfold_nri::wire::{Body, Link, Packet, Request, Response, TO_PLUGIN, TO_RUNTIME};

/// A call of the method `Go` on stream 3.
const CALL: &[u8] = b"\0\0\0\x04\0\0\0\x03\x01\0\x12\x02Go";
/// An empty response on stream 1.
const ANSWER: &[u8] = b"\0\0\0\0\0\0\0\x01\x02\0";

fn frame(connection: u32, bytes: &[u8]) -> Vec<u8> {
    let length = (bytes.len() as u32).to_be_bytes();
    [&connection.to_be_bytes(), &length, bytes].concat()
}

fn call(payload: Vec<u8>) -> Packet {
    let (service, method) = (String::new(), "Go".into());
    let body = Body::Request(Request {
        service,
        method,
        payload,
    });
    Packet {
        connection: TO_PLUGIN,
        stream: 3,
        body,
    }
}

#[test]
fn a_message_can_be_cut_anywhere_with_the_other_connection_in_between() {
    let twice = CALL.repeat(2);
    for cut in 0..CALL.len() {
        let frames = [
            frame(1, &twice[..cut]),
            frame(2, ANSWER),
            frame(1, &twice[cut..]),
        ];
        let mut link = Link::new(Cursor::new(frames.concat()));
        let body = Body::Response(Response::default());
        assert_eq!(
            link.receive().unwrap(),
            Packet {
                connection: TO_RUNTIME,
                stream: 1,
                body
            }
        );
        assert_eq!(link.receive().unwrap(), call(Vec::new()));
        assert_eq!(link.receive().unwrap(), call(Vec::new()));
        assert_eq!(link.receive().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}

#[test]
fn a_long_message_starts_with_a_frame_that_fits_the_runtimes_buffer() {
    let sent = |packet: &Packet| {
        let mut bytes = Cursor::new(Vec::new());
        Link::new(&mut bytes).send(packet).unwrap();
        bytes.into_inner()
    };
    assert_eq!(sent(&call(Vec::new())), frame(1, CALL));
    let long = call(vec![7; 100_000]);
    assert_eq!(sent(&long)[4..8], 4096u32.to_be_bytes());
    assert_eq!(Link::new(Cursor::new(sent(&long))).receive().unwrap(), long);
}

#[test]
fn malformed_frames_and_messages_are_refused() {
    for bytes in [
        frame(3, CALL),
        b"\0\0\0\x01\xff\xff\xff\xff".to_vec(),
        frame(1, b"\xff\xff\xff\xff\0\0\0\x03\x01\0"),
        frame(1, b"\0\0\0\0\0\0\0\x03\x07\0"),
        frame(1, b"\0\0\0\x01\0\0\0\x03\x01\0\x12"),
    ] {
        let error = Link::new(Cursor::new(bytes)).receive().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
    }
}
