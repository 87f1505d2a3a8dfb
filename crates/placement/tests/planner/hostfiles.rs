//! Hostfiles and lists of hosts.

use pinfold_placement::Host;

fn slots(text: &str) -> String {
    let hosts = Host::parse_file(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
    let show = |host: Host| format!("{}:{}", host.name, host.slots.unwrap_or(0));
    Vec::from_iter(hosts.into_iter().map(show)).join(" ")
}

#[test]
fn slots_are_counted_in_every_launchers_way() {
    for text in [
        "a slots=2\nb slots=3",
        "a 2\nb\t3 # big",
        "a:2\rb:3",
        "a:2, b:3",
        "a\nb\na\nb\nb",
        "a SLOTS = 2 max_slots=8\nb slot=3",
        "a max-slots=2\nb np=3",
        "a rack=r1\na rack=r1\nb 3 rack=r2",
    ] {
        assert_eq!(slots(text), "a:2 b:3", "{text:?}");
    }
}

#[test]
fn extra_columns_and_typos_are_errors() {
    for (text, culprit) in [
        ("a 2 all.q@a UNDEFINED", "all.q@a"),
        ("10.0.0.1 a", "10.0.0.1 a"),
        ("a slots 2", "a slots 2"),
        ("a slots:2", "a slots:2"),
        ("a slo", "a slo"),
        ("a slots=", "a slots="),
        ("a rack= slots=2", "a rack="),
        ("2 a", "2 a"),
        ("a,2", "\"2\""),
        ("a machines=1", "machines=1"),
        ("a:2 slots=4", "a:2 slots=4"),
        ("a machine=0\na machine=1", "a machine=1"),
    ] {
        let error = Host::parse_file(text).unwrap_err().to_string();
        assert!(error.contains(culprit), "{text:?}: {error}");
    }
    assert!(Host::parse_list("a 2").is_err());
    assert_eq!(Host::parse_list("a b,c[1-2]").unwrap().len(), 4);
}
