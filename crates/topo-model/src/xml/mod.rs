//! hwloc's XML: versions 1 to 3 in, version 2 out.

mod attributes;
mod confinement;
mod devices;
mod gpus;
mod links;
mod objects;
mod tables;
mod tree;
mod write;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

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
        if is_other_format(text) {
            return Err(ReadError::UnknownFormat);
        }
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

    /// The machine as hwloc 2 reads it. That format has no place for free memory.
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
            return match next_element(reader) {
                Some(tag) if is_root(&tag) => Err("a second machine starts here".into()),
                _ => Ok(()),
            };
        }
    }
}

/// Whether this is some other program's XML, such as that of `nvidia-smi -q -x`.
fn is_other_format(text: &str) -> bool {
    next_element(&mut Reader::from_str(text)).is_some_and(|tag| !is_root(&tag))
}

/// Before version 1.0, hwloc wrote `<root>`.
fn is_root(tag: &BytesStart<'_>) -> bool {
    matches!(tag.name().into_inner(), "topology" | "root")
}

fn next_element<'a>(reader: &mut Reader<&'a [u8]>) -> Option<BytesStart<'a>> {
    loop {
        match reader.read_event().ok()? {
            Event::Start(tag) | Event::Empty(tag) => return Some(tag),
            Event::Eof => return None,
            _ => {}
        }
    }
}
