//! The names of enums that derive strum's `EnumString`.

use strum::{EnumMessage, VariantArray};

/// Every name that parses as a `T`. A value's own name comes before its aliases.
pub(crate) fn names<T: EnumMessage + VariantArray>() -> Vec<&'static str> {
    let of_value = |value: &T| value.get_serializations().iter().rev().copied();
    T::VARIANTS.iter().flat_map(of_value).collect()
}

/// The error for `text` that is not the name of a `T`.
pub(crate) fn none_of<T: EnumMessage + VariantArray>(text: &str) -> String {
    format!("{text:?} is none of {}", names::<T>().join(", "))
}
