//! hwloc's XML: versions 1 to 3 in, version 2 out.

mod attributes;
mod devices;
mod objects;
mod tables;
mod tree;
mod write;

use quick_xml::Reader;
use quick_xml::events::Event;

use crate::read::content;
use crate::{ReadError, Topology, limits};
use objects::Machine;

impl Topology {
    /// Reads a file that `lstopo` exported, in format 1, 2 or 3.
    ///
    /// # Errors
    /// If the text is cut short, is not such XML, or contradicts itself. The error names the line.
    pub fn from_xml(text: &str) -> Result<Self, ReadError> {
        let text = content(text)?;
        let mut reader = Reader::from_str(text);
        let mut machine = Machine::default();
        read_events(&mut reader, &mut machine).map_err(|reason| {
            let offset = reader.error_position().max(reader.buffer_position());
            let before = text.bytes().take(offset.saturating_sub(1) as usize);
            let line = 1 + before.filter(|&byte| byte == b'\n').count();
            ReadError::invalid(format!("line {line}"), reason)
        })?;
        Ok(Self::new(machine.finish())?)
    }

    /// The machine as hwloc 2 reads it. That format has no place for free memory, the inherited
    /// and isolated CPUs, or the cgroup's quota and memory limit.
    pub fn to_xml(&self) -> String {
        write::Document(self).to_string()
    }
}

fn read_events(reader: &mut Reader<&[u8]>, machine: &mut Machine) -> Result<(), String> {
    let mut depth = 0;
    loop {
        let event = reader.read_event().map_err(|error| error.to_string())?;
        match &event {
            Event::Start(tag) | Event::Empty(tag) => {
                let name = tag.name().into_inner();
                if depth == 0 && name != b"topology" {
                    return Err("this is not hwloc's XML, which starts with <topology>".into());
                }
                if depth == limits::DEPTH {
                    return Err(format!(
                        "the nesting is past the limit of {}",
                        limits::DEPTH
                    ));
                }
                machine.open(name, tag)?;
                match event {
                    Event::Start(_) => depth += 1,
                    _ => machine.close()?,
                }
            }
            Event::End(_) => {
                machine.close()?;
                depth -= 1;
            }
            Event::Text(text) => machine.text(text)?,
            Event::Eof => return Err("the file ends before </topology>".into()),
            _ => {}
        }
        if depth == 0 && matches!(event, Event::End(_) | Event::Empty(_)) {
            return Ok(());
        }
    }
}
