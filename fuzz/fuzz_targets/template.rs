//! The values of `--env`.

#![no_main]

use pinfold_launchers::{Placeholders, Template};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(template) = text.parse::<Template>() else {
        return;
    };
    assert_eq!(template.to_string().parse().as_ref(), Ok(&template));
    let task = Placeholders::new(&pinfold_fuzz::MACHINES[0], &Default::default(), u32::MAX);
    let assignment = format!("{}={}", template.name(), template.value(&task));
    assert!(!assignment.contains('\0'));
    assert!(text.contains('{') || assignment == text);
});
