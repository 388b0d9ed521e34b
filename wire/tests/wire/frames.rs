use bytes::Bytes;
use fascicle_wire::frame::*;
use fascicle_wire::{Code, Fault, Filter, Projection, View};

use crate::hex;

pub fn every_frame() -> Vec<Vec<u8>> {
    fn frame(head: impl Head, body: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        head.write(&mut out, body);
        out
    }
    let filter = Filter { without_deltas: true, invocation: Some("i1".into()), ..Filter::default() };
    let projection = Projection { view: View::Agent, filter };
    vec![
        frame(Hello { token: "fsc_token".into(), producer: 7 }, b""),
        frame(Subscribe { id: 1, thread: "t".into(), after: 2, follow: true, projection, credit: 3 }, b""),
        frame(Credit { id: 1, bytes: 2 }, b""),
        frame(Unsubscribe { id: 1 }, b""),
        frame(Append { id: 3, follows: 2, floor: 1, thread: "t".into() }, b"records"),
        frame(
            Call { id: 1, method: "POST".into(), path: "/v1/threads".into(), idempotency_key: Some("k".into()) },
            b"{}",
        ),
        frame(Welcome { members: vec!["127.0.0.1:7420".into()] }, b""),
        frame(Subscribed { id: 1, head: 2 }, b""),
        frame(Entries { id: 1, first: 2, count: 3, through: 4 }, b"records"),
        frame(Lines { id: 1, through: 2 }, b"{}\n"),
        frame(Ended { id: 1 }, b""),
        frame(Appended { id: 1, seq: 2 }, b""),
        frame(Answer { id: 1, status: 200 }, b"{}"),
        frame(Failed { id: 1, fault: Fault::new(Code::Gone, "deleted") }, b""),
        frame(Attach { id: 1 }, b""),
    ]
}

fn first_frame(bytes: &[u8], max_bytes: usize) -> Result<Option<Frame>, Fault> {
    let mut decoder = Decoder::default();
    decoder.feed(&[Bytes::copy_from_slice(bytes)]);
    decoder.next(max_bytes)
}

/// A changed line needs a new protocol version.
#[test]
fn golden_bytes() {
    insta::assert_snapshot!(every_frame().iter().map(|frame| hex(frame)).collect::<Vec<_>>().join("\n"));
}

#[test]
fn a_frame_gives_back_its_head_and_body() {
    let frame = first_frame(&[&PREAMBLE[..], &every_frame()[4]].concat(), 100).unwrap().unwrap();
    assert_eq!(ToNode::decode(&frame), Ok(ToNode::Append(Append { id: 3, follows: 2, floor: 1, thread: "t".into() })));
    assert_eq!(ToClient::decode(&frame).unwrap_err().message, "a frame with tag 5: unknown tag");
    assert_eq!(frame.into_body(), "records");
}

#[test]
fn a_bad_start_is_refused_with_its_cause() {
    let refusal = |bytes: &[u8]| first_frame(bytes, 100).unwrap_err().message;
    assert!(refusal(b"GET /").contains("preamble"));
    assert!(refusal(b"FSC\x09").contains("version 9"));
    assert!(refusal(b"FSC\x01\xff\xff\xff\xff\x01\0\0").contains("past the limit of 100"));
    assert!(refusal(b"FSC\x01\0\0\0\0\x01\0\0").contains("head is longer"));
}
