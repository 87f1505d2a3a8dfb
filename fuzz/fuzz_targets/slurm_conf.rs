//! srun's flags on the first line, then slurm.conf, gres.conf and any file that they include, each
//! after a line of `---`.

#![no_main]

use pinfold::launchers::SlurmSite;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (flags, files) = text.split_once('\n').unwrap_or((text, ""));
    let files: Vec<&str> = files.split("---\n").collect();
    let read = |path: &str| {
        let file = files.get(path.parse().unwrap_or(2));
        Ok(file.copied().unwrap_or_default().to_owned())
    };
    if let Ok(site) = SlurmSite::read(Some("0"), Some("1"), read)
        && let Ok(launch) = pinfold::Launch::srun_at(&site, flags, |_| None, read)
    {
        pinfold_fuzz::exercise_launch(&launch);
    }
});
