//! The pages of the manual, and their code blocks.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

#[path = "../../../crates/xtask/pages.rs"]
mod pages;

pub(super) struct Page {
    path: PathBuf,
    text: String,
}

pub(super) struct Block {
    /// Its file and line.
    pub(super) place: String,
    /// Empty for a block that is only indented.
    pub(super) language: String,
    pub(super) text: String,
    /// Where it lies in its page, with its fences.
    span: Range<usize>,
}

impl Page {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let paths = pages::pages(Path::new(env!("CARGO_MANIFEST_DIR"))).unwrap();
        assert!(!paths.is_empty());
        paths.into_iter().map(|path| Self {
            text: fs::read_to_string(&path).unwrap(),
            path,
        })
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        let mut events = Parser::new(&self.text).into_offset_iter();
        std::iter::from_fn(move || {
            let (language, span) = events.find_map(|(event, span)| match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => {
                    Some((language.into_string(), span))
                }
                Event::Start(Tag::CodeBlock(_)) => Some((String::new(), span)),
                _ => None,
            })?;
            let text = events.by_ref().map_while(|(event, _)| match event {
                Event::Text(text) => Some(text.into_string()),
                _ => None,
            });
            let line = self.text[..span.start].matches('\n').count() + 1;
            Some(Block {
                place: format!("{}:{line}", self.path.display()),
                language,
                text: text.collect(),
                span,
            })
        })
    }

    /// Gives blocks new text. `edits` are in the page's order.
    pub(super) fn rewrite(&self, edits: &[(Block, String)]) {
        let mut page = self.text.clone();
        for (block, text) in edits.iter().rev() {
            let fenced = page[block.span.clone()].replacen(&block.text, text, 1);
            page.replace_range(block.span.clone(), &fenced);
        }
        fs::write(&self.path, page).unwrap();
    }
}
