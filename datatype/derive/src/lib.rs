//! `#[derive(Record)]`, which the crate `farside` re-exports. It emits no `unsafe` code.

use proc_macro::TokenStream;
use quote::quote;
use syn::{Data, DeriveInput, Error, parse_macro_input, parse_quote};

/// Implements `Record` for a struct whose fields are records, or arrays of them.
#[proc_macro_derive(Record)]
pub fn derive_record(input: TokenStream) -> TokenStream {
    let DeriveInput { ident, mut generics, data, .. } = parse_macro_input!(input);
    let fields = match data {
        Data::Struct(data) if !data.fields.is_empty() => data.fields,
        _ => {
            let error = Error::new_spanned(ident, "a `Record` is a struct with at least one field");
            return error.into_compile_error().into();
        }
    };
    let (names, types) = (fields.members(), Vec::from_iter(fields.iter().map(|field| &field.ty)));
    if !generics.params.is_empty() {
        let bounds = &mut generics.make_where_clause().predicates;
        bounds.push(parse_quote!(Self: ::farside::raw::Pod));
        types.iter().for_each(|field| bounds.push(parse_quote!(#field: ::farside::raw::Member)));
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();
    quote! {
        impl #parameters ::farside::Record for #ident #arguments #bounds {
            const UNIFORM: ::core::option::Option<::farside::Primitive> =
                ::farside::raw::uniform(&[#(<#types as ::farside::raw::Member>::ELEMENTS),*]);

            fn datatype() -> ::farside::Datatype {
                ::farside::fields!(Self { #(#names),* })
            }
        }
    }
    .into()
}
