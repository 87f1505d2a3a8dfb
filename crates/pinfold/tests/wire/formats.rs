//! The formats, and the ways in which a user's own types hold ours.

use std::error::Error;
use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Json,
    Toml,
    Yaml,
    Cbor,
    NamedMessagePack,
    CompactMessagePack,
    Ron,
    Bincode,
    Postcard,
}

use Format::*;

/// Those in which serde can have untagged and flattened types at all.
const SELF_DESCRIBING: [Format; 6] = [Json, Toml, Yaml, Cbor, NamedMessagePack, CompactMessagePack];

impl Format {
    pub(crate) fn pass<T: Serialize + DeserializeOwned>(
        self,
        value: &T,
    ) -> Result<T, Box<dyn Error>> {
        Ok(match self {
            Json => serde_json::from_str(&serde_json::to_string(value)?)?,
            Toml => toml::from_str(&toml::to_string(value)?)?,
            Yaml => serde_norway::from_str(&serde_norway::to_string(value)?)?,
            Cbor => {
                let mut bytes = Vec::new();
                ciborium::into_writer(value, &mut bytes)?;
                ciborium::from_reader(&bytes[..])?
            }
            NamedMessagePack => rmp_serde::from_slice(&rmp_serde::to_vec_named(value)?)?,
            CompactMessagePack => rmp_serde::from_slice(&rmp_serde::to_vec(value)?)?,
            Ron => ron::from_str(&ron::to_string(value)?)?,
            Bincode => bincode::deserialize(&bincode::serialize(value)?)?,
            Postcard => postcard::from_bytes(&postcard::to_allocvec(value)?)?,
        })
    }

    #[track_caller]
    pub(crate) fn assert_keeps<T: Serialize + DeserializeOwned + PartialEq + Debug>(
        self,
        value: &T,
    ) {
        match self.pass(value) {
            Ok(read) => assert_eq!(&read, value, "in {self:?}"),
            Err(error) => panic!("in {self:?}: {error}\n{value:?}"),
        }
    }
}

/// The number after the value shows that a reader took no more and no less than was written.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Field<T> {
    value: T,
    after: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged<T> {
    Other { other: bool },
    Ours(T),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged<T> {
    Ours { value: T },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Flattened<T> {
    pub(crate) before: u32,
    #[serde(flatten)]
    pub(crate) rest: T,
}

/// Requires `value` to come back equal from every format, also where serde buffers it.
#[track_caller]
pub(crate) fn assert_survives<T: Serialize + DeserializeOwned + PartialEq + Debug + Clone>(
    value: &T,
) {
    let field = || Field {
        value: value.clone(),
        after: 7,
    };
    for format in SELF_DESCRIBING.into_iter().chain([Ron, Bincode, Postcard]) {
        format.assert_keeps(&field());
    }
    for format in SELF_DESCRIBING {
        format.assert_keeps(&Untagged::Ours(field()));
        format.assert_keeps(&Tagged::Ours {
            value: value.clone(),
        });
        format.assert_keeps(&Flattened {
            before: 7,
            rest: field(),
        });
    }
}
