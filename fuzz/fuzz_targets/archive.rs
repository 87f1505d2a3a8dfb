//! A machine's file as bytes: a tar or text in any encoding, compressed or not.

#![no_main]

use std::io::Write;

/// Recomputes the checksum of each tar header, so that a mutated header reaches the parser.
fn fix_checksums(archive: &mut [u8]) {
    let blocks = archive.chunks_exact_mut(512);
    for header in blocks.filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut archive = bytes.to_vec();
    fix_checksums(&mut archive);
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&archive).unwrap();
    if let Ok(machine) = pinfold::load(file.path(), pinfold::Devices::Read) {
        pinfold_fuzz::exercise_machine(&machine);
    }
});
