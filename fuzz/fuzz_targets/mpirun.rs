//! mpirun's flags on the first line, and after it the rankfile or hostfile that they name.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (flags, file) = text.split_once('\n').unwrap_or((text, ""));
    if let Ok(launch) = pinfold::Launch::mpirun(flags, |_| Ok(file.to_owned())) {
        pinfold_fuzz::exercise_launch(&launch);
    }
});
