//! The `Serialize` and `Deserialize` derives that pinfold's types use in place of serde's.
//!
//! They take serde's attributes and give the same JSON. In a binary format they write a struct as
//! its JSON text, because such formats cannot skip a field. `pinfold_topo_model::wire` exports
//! them.
//!
//! ```
//! use pinfold_topo_model::wire::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! struct Size {
//!     #[serde(skip_serializing_if = "Option::is_none")]
//!     cores: Option<u32>,
//!     cpus: Option<u32>,
//! }
//!
//! let size = Size { cores: None, cpus: Some(4) };
//! assert_eq!(serde_json::to_string(&size)?, r#"{"cpus":4}"#);
//! # Ok::<(), serde_json::Error>(())
//! ```

#![forbid(unsafe_code)]

use proc_macro::TokenStream;
use proc_macro2::{Ident, Span, TokenTree};
use quote::quote;
use syn::{Attribute, Data, DeriveInput, Fields, Meta, Visibility, parse_macro_input};

/// Implements `serde::Serialize` for a type without parameters.
#[proc_macro_derive(Serialize, attributes(serde))]
pub fn serialize(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    let (name, remote, copy) = (&input.ident, input.ident.to_string(), copy_of(&input));
    let as_text = has_keys(&input).then(|| {
        quote! {
            if !serializer.is_human_readable() {
                return ::pinfold_topo_model::wire::as_json_text(self, serializer);
            }
        }
    });
    TokenStream::from(quote! {
        const _: () = {
            #[derive(::serde::Serialize)]
            #[serde(remote = #remote, rename = #remote, bound = "")]
            #[allow(dead_code, clippy::all)]
            #copy

            impl ::serde::Serialize for #name {
                fn serialize<S: ::serde::Serializer>(
                    &self,
                    serializer: S,
                ) -> ::core::result::Result<S::Ok, S::Error> {
                    #as_text
                    __Copy::serialize(self, serializer)
                }
            }
        };
    })
}

/// Implements `serde::Deserialize` for a type without parameters.
#[proc_macro_derive(Deserialize, attributes(serde))]
pub fn deserialize(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    let (name, remote, copy) = (&input.ident, input.ident.to_string(), copy_of(&input));
    let or_text = has_keys(&input)
        .then(|| quote!(let deserializer = ::pinfold_topo_model::wire::OrJsonText(deserializer);));
    TokenStream::from(quote! {
        const _: () = {
            #[derive(::serde::Deserialize)]
            #[serde(remote = #remote, rename = #remote, bound = "")]
            #[allow(dead_code, clippy::all)]
            #copy

            impl<'de> ::serde::Deserialize<'de> for #name {
                fn deserialize<D: ::serde::Deserializer<'de>>(
                    deserializer: D,
                ) -> ::core::result::Result<Self, D::Error> {
                    #or_text
                    __Copy::deserialize(deserializer)
                }
            }
        };
    })
}

/// A private copy of the type's definition, with only serde's attributes, for serde's own derive to
/// work on. `remote = "Self"` would need no copy, but it would give the type public functions named
/// `serialize` and `deserialize`, which hide the traits' methods.
fn copy_of(input: &DeriveInput) -> DeriveInput {
    let only_serde =
        |attrs: &mut Vec<Attribute>| attrs.retain(|attr| attr.path().is_ident("serde"));
    let only_serde_in = |fields: &mut Fields| {
        fields
            .iter_mut()
            .for_each(|field| only_serde(&mut field.attrs))
    };

    let mut copy = input.clone();
    copy.ident = Ident::new("__Copy", Span::call_site());
    copy.vis = Visibility::Inherited;
    only_serde(&mut copy.attrs);
    match &mut copy.data {
        Data::Struct(data) => only_serde_in(&mut data.fields),
        Data::Enum(data) => data.variants.iter_mut().for_each(|variant| {
            only_serde(&mut variant.attrs);
            only_serde_in(&mut variant.fields);
        }),
        Data::Union(_) => {}
    }
    copy
}

/// Whether the type's JSON is an object. Numbers, names and lists work in every format unchanged.
fn has_keys(input: &DeriveInput) -> bool {
    let has_attribute = |word: &str| {
        input.attrs.iter().any(|attr| match &attr.meta {
            Meta::List(list) if list.path.is_ident("serde") => (list.tokens.clone().into_iter())
                .any(|token| matches!(token, TokenTree::Ident(name) if name == word)),
            _ => false,
        })
    };
    match &input.data {
        Data::Struct(data) => {
            matches!(data.fields, Fields::Named(_)) && !has_attribute("transparent")
        }
        _ => has_attribute("tag"),
    }
}
