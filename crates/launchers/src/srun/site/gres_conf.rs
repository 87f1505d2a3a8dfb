//! Reads the GPUs of `gres.conf`.

use pinfold_placement::Host;

use super::syntax::{Line, Reader, Setting};
use super::{GpuLine, Site};
use crate::FlagError;

/// Slurm's own limit on a node's devices of one name.
const MAX_GPUS: usize = 1024;
const KEYS: [&str; 11] = [
    "AutoDetect",
    "Cores",
    "Count",
    "CPUs",
    "File",
    "Flags",
    "Links",
    "MultipleFiles",
    "Name",
    "NodeName",
    "Type",
];

impl Site {
    pub(super) fn read_gres_conf(
        &mut self,
        path: &str,
        reader: &mut Reader,
    ) -> Result<(), FlagError> {
        for line in &reader.lines(path)? {
            self.read_gres(line, reader)
                .map_err(|problem| line.error(problem))?;
        }
        Ok(())
    }

    fn read_gres(&mut self, line: &Line, reader: &mut Reader) -> Result<(), String> {
        if let Some(mechanism) = line.get("AutoDetect") {
            let detects = !mechanism.value.eq_ignore_ascii_case("off");
            match line.get("NodeName") {
                None => self.detects_gpus = detects,
                Some(list) => {
                    for name in reader.names(list)? {
                        self.node_entries.entry(name).or_default().detects_gpus = Some(detects);
                    }
                }
            }
        }
        let name = match line.get("Name") {
            _ if !KEYS.iter().any(|key| line.starts_with(key)) => None,
            None if line.get("AutoDetect").is_some() => return Ok(()),
            name => name,
        };
        let name = name.ok_or("a line of gres.conf needs Name= or AutoDetect=")?;
        if !name.value.eq_ignore_ascii_case("gpu") {
            return Ok(());
        }
        if let Some(cpus) = line.get("CPUs") {
            return Err(format!(
                "{} is not supported: Slurm now takes Cores=",
                cpus.unsupported("")
            ));
        }
        let files = match (line.get("File"), line.get("MultipleFiles")) {
            (Some(files), _) => file_numbers(files)?,
            // All the files of `MultipleFiles` belong to one GPU.
            (None, Some(files)) => file_numbers(files)?.into_iter().take(1).collect(),
            (None, None) if line.get("Cores").is_some() => {
                return Err("a GPU with Cores= needs File=".to_owned());
            }
            (None, None) => return Ok(()),
        };
        let nodes = line
            .get("NodeName")
            .map(|list| reader.names(list))
            .transpose()?;
        for name in nodes.iter().flatten() {
            let entry = self.node_entries.entry(name.clone()).or_default();
            entry.gpus.push(self.gpus.len());
        }
        if nodes.is_none() {
            self.gpus_of_all.push(self.gpus.len());
        }
        self.gpus.push(GpuLine {
            kind: line.get("Type").and_then(|kind| kind.words().next()),
            files,
            cores: line.get("Cores").map(Setting::indexes).transpose()?,
        });
        Ok(())
    }
}

/// The number at the end of each file's name: 0, 1 and 3 for `/dev/nvidia[0-1],/dev/nvidia3`.
fn file_numbers(files: &Setting) -> Result<Vec<u32>, String> {
    let names = Host::parse_list(&files.value.replace(['/', ':'], "_")).ok();
    let names = names.filter(|names| (1..=MAX_GPUS).contains(&names.len()));
    let names = names.ok_or_else(|| files.is_not("up to 1024 files such as /dev/nvidia[0-3]"))?;
    let number = |file: &Host| {
        let stem = file
            .name
            .trim_end_matches(|letter: char| letter.is_ascii_digit());
        file.name[stem.len()..].parse().unwrap_or(0)
    };
    Ok(names.iter().map(number).collect())
}
