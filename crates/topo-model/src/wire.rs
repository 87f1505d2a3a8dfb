//! Serde support that works in any format and across releases. It is for pinfold's own crates,
//! which import `Serialize` and `Deserialize` from here.
//!
//! Our structs omit keys that have their default value, and later releases add keys. Formats such
//! as bincode identify fields by position, and would misread both. So a format that is not
//! human-readable gets each struct as its JSON text.
//!
//! That text is wrapped in a tuple of one element. Inside an untagged or flattened type, serde
//! buffers the input and then reports every format as human-readable. There it hands a struct's
//! visitor only maps and sequences, never a bare string.

use std::fmt;

pub use pinfold_derive::{Deserialize, Serialize};
pub use serde::de::Deserialize;
use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};
pub use serde::ser::Serialize;
use serde::{Deserializer, Serializer};

/// Implements `Serialize` through `Display` and `Deserialize` through `FromStr`.
macro_rules! serde_as_text {
    ($name:ident $(<$parameter:ident: $bound:path>)?) => {
        impl$(<$parameter: $bound>)? serde::Serialize for $name$(<$parameter>)? {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de $(, $parameter: $bound)?> serde::Deserialize<'de> for $name$(<$parameter>)? {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text: String = serde::Deserialize::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Writes `value` for a binary format: as a tuple that holds its JSON text.
pub fn as_json_text<S: Serializer>(value: &impl Serialize, to: S) -> Result<S::Ok, S::Error> {
    let text = serde_json::to_string(value).map_err(serde::ser::Error::custom)?;
    (text,).serialize(to)
}

/// Wraps a deserializer so that it accepts both a map and the tuple that [`as_json_text`] writes.
pub struct OrJsonText<D>(pub D);

impl<'de, D: Deserializer<'de>> Deserializer<'de> for OrJsonText<D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.0.is_human_readable() {
            true => self.0.deserialize_any(EitherForm(visitor)),
            false => self.0.deserialize_tuple(1, EitherForm(visitor)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        match self.0.is_human_readable() {
            true => self.0.deserialize_struct(name, fields, EitherForm(visitor)),
            false => self.deserialize_any(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

struct EitherForm<V>(V);

impl<'de, V: Visitor<'de>> Visitor<'de> for EitherForm<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(keys)
    }

    /// Refuses any other sequence. It would hold fields by position, of which some may be omitted.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<V::Value, A::Error> {
        let text = match list.next_element::<String>() {
            Ok(Some(text)) if text.starts_with('{') => text,
            _ => return Err(A::Error::invalid_type(Unexpected::Seq, &self)),
        };
        let mut json = serde_json::Deserializer::from_reader(text.as_bytes());
        json.deserialize_map(self.0)
            .and_then(|value| json.end().map(|()| value))
            .map_err(A::Error::custom)
    }
}

/// A value that a later release may write in a way that this one cannot read.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(untagged)]
pub enum IfKnown<T> {
    /// It was read.
    Known(T),
    /// It was not understood, and was skipped.
    #[serde(skip_serializing)]
    Unknown(IgnoredAny),
}

impl<T> IfKnown<T> {
    /// The value, if it was read.
    pub fn known(self) -> Option<T> {
        match self {
            Self::Known(value) => Some(value),
            Self::Unknown(_) => None,
        }
    }
}

/// For `#[serde(with)]`: a `Result` as `{"ok": …}` or `{"error": …}`, and `Ok(())` as `{}`. Serde's
/// own form needs a null, which TOML lacks. In YAML it needs a tag, which serde's buffering loses.
pub mod result {
    use serde::de::IntoDeserializer;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    struct Either<T, E> {
        #[serde(skip_serializing_if = "Option::is_none")]
        ok: Option<T>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<E>,
    }

    /// Writes the result.
    pub fn serialize<T: Serialize, E: Serialize, S: Serializer>(
        result: &Result<T, E>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        let ok = result.as_ref().ok().filter(|_| size_of::<T>() > 0);
        let error = result.as_ref().err();
        Either { ok, error }.serialize(to)
    }

    /// Reads the result.
    pub fn deserialize<'de, T: Deserialize<'de>, E: Deserialize<'de>, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Result<T, E>, D::Error> {
        let Either { ok, error } = Either::deserialize(from)?;
        match (ok, error) {
            (_, Some(error)) => Ok(Err(error)),
            (Some(value), _) => Ok(Ok(value)),
            _ => T::deserialize(().into_deserializer()).map(Ok),
        }
    }
}

/// For `#[serde(with)]`: a map by NUMA node, with strings as keys. TOML has no other keys, and once
/// serde has buffered JSON it no longer turns a key such as `"0"` into a number.
pub mod by_node {
    use std::collections::BTreeMap;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::NodeId;

    /// Writes the map.
    pub fn serialize<T: Serialize, S: Serializer>(
        map: &BTreeMap<NodeId, T>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_map(map.iter().map(|(node, value)| (node.to_string(), value)))
    }

    /// Reads the map.
    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
        from: D,
    ) -> Result<BTreeMap<NodeId, T>, D::Error> {
        let entries = BTreeMap::<String, T>::deserialize(from)?.into_iter();
        entries
            .map(|(node, value)| Ok((NodeId(node.parse().map_err(D::Error::custom)?), value)))
            .collect()
    }
}
