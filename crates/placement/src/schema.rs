//! The JSON Schemas that cannot be derived.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::stored::{CURRENT, Version};
use crate::{
    ArenaMemory, ArenaScope, Binding, Budget, ByteSize, Distribution, GpuVisibility, HostOrder,
    HostSet, HugePageChoice, MemoryRequest, Runs,
};

/// The schema of values that are stored as the text that their flag takes. A number without quotes
/// is accepted too.
macro_rules! text_schemas {
    ($($name:ident: $examples:expr,)*) => {
        $(
            impl JsonSchema for $name {
                fn schema_name() -> Cow<'static, str> {
                    stringify!($name).into()
                }

                fn json_schema(_: &mut SchemaGenerator) -> Schema {
                    json_schema!({"type": ["string", "integer"], "examples": $examples})
                }
            }
        )*

        #[test]
        fn the_examples_parse() {
            $($examples.into_iter().for_each(|text| _ = text.parse::<$name>().unwrap());)*
        }
    };
}

text_schemas! {
    ArenaMemory: ["hbm", "hbm-first"],
    ArenaScope: ["node", "task", "l3", "interleave", "replica"],
    Binding: ["none", "core", "l3", "numa"],
    Budget: ["8G", "50%"],
    ByteSize: ["512M", "4GiB"],
    Distribution: ["pack", "spread", "package=cyclic"],
    GpuVisibility: ["own", "all"],
    HostOrder: ["block", "cyclic", "plane=4"],
    HostSet: ["0-3,8"],
    HugePageChoice: ["transparent", "2M"],
    MemoryRequest: ["bind", "interleave:all", "prefer:hbm"],
    Runs: ["8", "4*3,2"],
}

impl JsonSchema for Version {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Version".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"description": "The format's version.", "const": CURRENT})
    }
}
