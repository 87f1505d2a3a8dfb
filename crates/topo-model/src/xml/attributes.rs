//! The attributes of one element.

use std::borrow::Cow;
use std::str::FromStr;

use quick_xml::events::BytesStart;
use smallvec::SmallVec;

use crate::{Id, IdSet, ParseError};

/// The name and raw value of each attribute. They are split once, so that look-ups parse nothing.
pub(super) struct Attributes<'a>(SmallVec<[(&'a str, &'a str); 16]>);

impl<'a> Attributes<'a> {
    pub(super) fn new(tag: &'a BytesStart<'_>) -> Result<Self, String> {
        let mut pairs = SmallVec::new();
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| error.to_string())?;
            if let Cow::Borrowed(value) = attribute.value {
                pairs.push((attribute.key.into_inner(), value));
            }
        }
        Ok(Self(pairs))
    }

    /// A value with its entities still escaped, which is enough for keywords and numbers.
    pub(super) fn raw(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.0.iter().find(|(key, _)| *key == name)?;
        Some(value)
    }

    pub(super) fn text(&self, name: &str) -> Result<Option<String>, String> {
        let text = self.raw(name).map(quick_xml::escape::unescape).transpose();
        Ok(text
            .map_err(|error| format!("{name}: {error}"))?
            .map(Cow::into_owned))
    }

    pub(super) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        let parse = |value: &str| {
            value
                .parse()
                .map_err(|_| format!("{name}=\"{value:.40}\" is not a number in range"))
        };
        // hwloc writes -1 for a number that it does not know.
        let known = self.raw(name).filter(|value| !["", "-1"].contains(value));
        known.map(parse).transpose()
    }

    /// An object's `os_index` as an id.
    pub(super) fn id<I: Id>(&self) -> Result<I, String> {
        match self.number("os_index")? {
            Some(id) if id < I::LIMIT => Ok(I::new(id)),
            Some(id) => Err(ParseError::past_limit::<I>(id).to_string()),
            None => Err(format!("a {} has no os_index", I::NOUN)),
        }
    }

    pub(super) fn set<I: Id>(&self, name: &str) -> Result<Option<IdSet<I>>, String> {
        let set = self.raw(name).map(IdSet::from_mask).transpose();
        set.map_err(|error| format!("{name}: {error}"))
    }
}
