//! What one release writes, another reads.

use pinfold::plan::Reason;
use pinfold::{ErrorKind, JobSpec, Refusal};
use serde_json::json;

use crate::support::{machine, refused};

#[test]
fn a_binary_format_holds_the_json_text() {
    let text = br#"{"version":1,"tasks":2,"cores":4}"#;
    let (bytes, job) = (
        [&[text.len() as u8], &text[..]].concat(),
        JobSpec::tasks(2).cores(4),
    );
    assert_eq!(postcard::to_allocvec(&job).unwrap(), bytes);
    assert_eq!(postcard::from_bytes(&bytes), Ok(job));
}

#[test]
fn message_pack_with_keys_is_read_and_fields_by_position_are_not() {
    let read = |value| rmp_serde::from_slice::<JobSpec>(&rmp_serde::to_vec(&value).unwrap()).ok();
    let job = JobSpec::tasks(2).cores(4);
    assert_eq!(read(json!({"tasks": 2, "cores": 4})), Some(job));
    assert_eq!(read(json!([1, 2, 4])), None);
}

#[test]
fn kinds_and_reasons_keep_their_names() {
    let names = "invalid_input does_not_fit not_found already_exists in_use permission_denied \
        unsupported not_granted timed_out system";
    assert_eq!(
        json!(ErrorKind::ALL),
        json!(Vec::from_iter(names.split(' ')))
    );

    let refusal = refused(&machine("core:4 pu:1"), "tasks=1; cores=6");
    assert_eq!(
        json!(refusal),
        json!({
            "kind": "does_not_fit",
            "message": "the job needs 6 whole cores (1 task x 6) and can use 4; it would fit with `cores = 4`",
            "reason": {
                "name": "too_few_cpus",
                "details": {"tasks": 1, "each": 6, "unit": "core", "available": 4, "unusable": []},
            },
            "suggestions": [{
                "changes": [{"key": "cores", "value": 4}],
                "job": {"version": 1, "tasks": 1, "cores": 4},
            }],
        })
    );
}

#[test]
fn a_refusal_of_a_later_release_keeps_its_kind_and_message() {
    let suggestion = |key: &str| json!({"changes": [{"key": key, "value": 1}], "job": {key: 1}});
    let later = |kind: &str| -> Refusal {
        let refusal = json!({
            "kind": kind,
            "message": "too hot; it would fit with less",
            "reason": {"name": "too_hot", "details": {"watts": 900}},
            "suggestions": [suggestion("watts"), suggestion("tasks")],
            "since": 3,
        });
        bincode::deserialize(&bincode::serialize(&refusal.to_string()).unwrap()).unwrap()
    };
    let refusal = later("does_not_fit");
    assert!(matches!(*refusal.reason, Reason::Unknown { .. }));
    assert_eq!(refusal.kind(), ErrorKind::DoesNotFit);
    assert_eq!(refusal.to_string(), "too hot; it would fit with less");
    let jobs = refusal.suggestions.into_iter().map(|known| known.job);
    assert_eq!(Vec::from_iter(jobs), [JobSpec::tasks(1)]);
    assert_eq!(later("overheated").kind(), ErrorKind::System);
}
