//! The Fortran bindings: which functions have one, and what each argument is in Fortran.
//!
//! The standard names its arguments consistently, so where a C type does not tell, the name does.

pub mod entries;
pub mod interfaces;

use crate::table::{CONVERSIONS, Function, HANDLES, Parameter, Table};

const LOGICALS: &str = "commute complete flag high is_set logical_false logical_true periods \
                        remain_dims reorder weighted";
/// These chapters have no Fortran bindings, but for two conversions that `modules.f90.in` declares.
const ONLY_IN_C: [&str; 4] =
    ["Handles as integers", CONVERSIONS, "Tool interface", "MPICH's extensions for C"];

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// `mpif.h` and `use mpi`, which share their entry points.
    Classic,
    F08,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It has the same bytes in both languages.
    Plain,
    /// C's command line, which Fortran does not pass.
    Absent,
    Handle,
    /// A handle that the call makes.
    NewHandle,
    /// A handle that the call uses, and may set to null.
    UpdatedHandle,
    Handles,
    Status,
    Text,
    /// A string that the call writes.
    Answer,
    /// The room in an answer, which in C counts a terminator.
    Room,
    /// The strings of a command, which only unsupported functions take.
    Command,
    /// One place in an array of requests, or several. Fortran counts from 1.
    Index,
    Weights,
    Procedure,
    /// The address of a buffer that is detached, which only `mpi_f08` returns.
    Detached,
    Buffer(Role),
}

/// What a call does with a buffer, and so what becomes of an array section.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It has a datatype of its own, which the section's replaces.
    Block,
    /// It holds a block for each rank, all of one datatype.
    Blocks,
    /// It has no one datatype of its own, so a section is copied.
    Staged,
    /// It is a range of memory, which a section is not.
    Memory,
    /// Only its first address counts.
    Address,
}

/// A function as one method of Fortran has it.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub function: &'a Function,
    pub method: Method,
    /// Whether `function` is from `fortran.txt`.
    pub is_variant: bool,
}

pub fn bindings<'a>(table: &'a Table, method: Method) -> Vec<Binding<'a>> {
    let chapters = table.chapters.iter().filter(|chapter| !ONLY_IN_C.contains(&chapter.title));
    let bind = |standard: &'a Function| {
        let variant = table.fortran_variants.iter().find(|variant| variant.name == standard.name);
        Binding { function: variant.unwrap_or(standard), method, is_variant: variant.is_some() }
    };
    let exists = |binding: &Binding| match method {
        Method::Classic => !binding.is_large(),
        Method::F08 => {
            !["MPI_Attr_", "MPI_Keyval_"].iter().any(|it| binding.name().starts_with(it))
        }
    };
    chapters.flat_map(|chapter| &chapter.items).map(bind).filter(exists).collect()
}

fn is_logical(parameter: &Parameter) -> bool {
    LOGICALS.split_whitespace().any(|name| name == parameter.name)
}

impl<'a> Binding<'a> {
    pub fn name(self) -> &'a str {
        &self.function.name
    }

    fn is_large(self) -> bool {
        self.name().ends_with("_c")
    }

    /// Whether the name, less any `_c`, is or ends in one of `words`.
    fn ends_in(self, words: &[&str]) -> bool {
        words.iter().any(|word| self.name().trim_end_matches("_c").ends_with(word))
    }

    fn has_ierror(self) -> bool {
        self.function.returns.is_none() && !self.function.variadic
    }

    fn named(self, name: &str) -> Option<&'a Parameter> {
        self.function.parameters.iter().find(|parameter| parameter.name == name)
    }

    fn typed(self, base: &str) -> Option<&'a Parameter> {
        self.function.parameters.iter().find(|parameter| parameter.base == base)
    }

    /// The parameters after `parameter`.
    fn after(self, parameter: &Parameter) -> &'a [Parameter] {
        let all = &self.function.parameters;
        &all[all.iter().position(|it| it.name == parameter.name).expect("it is one of them") + 1..]
    }

    fn arguments(self) -> impl Iterator<Item = (&'a Parameter, Kind)> {
        self.function.parameters.iter().map(move |parameter| (parameter, self.kind(parameter)))
    }

    /// Whether buffers come as descriptors, for which the procedure is `bind(C)`.
    fn takes_descriptors(self) -> bool {
        self.method == Method::F08
            && self.arguments().any(|(_, kind)| matches!(kind, Kind::Buffer(_)))
    }

    /// The name of the specific procedure, as the standard gives it. `prefix` is `P` or nothing.
    fn specific(self, prefix: &str) -> String {
        let suffix = match self.method {
            Method::Classic => "",
            Method::F08 if self.takes_descriptors() => "_f08ts",
            Method::F08 => "_f08",
        };
        format!("{prefix}{}{suffix}", self.name())
    }

    fn kind(self, parameter: &Parameter) -> Kind {
        let Parameter { name, base, constant, stars, .. } = *parameter;
        let is_array = !parameter.brackets.is_empty();
        match (base, name) {
            (_, "argc" | "argv") if self.named("argc").is_some() => Kind::Absent,
            (_, "buflen" | "pset_len") => Kind::Room,
            (_, "index" | "array_of_indices") if self.typed("Request").is_some() => Kind::Index,
            (_, "buffer_addr") => Kind::Detached,
            _ if name.ends_with("weights") => Kind::Weights,
            _ if base.contains("_function") => Kind::Procedure,
            ("Status", _) => Kind::Status,
            ("char", _) if is_array => Kind::Command,
            ("char", _) if constant => Kind::Text,
            ("char", _) => Kind::Answer,
            ("void", _) if !is_logical(parameter) => Kind::Buffer(self.role(parameter)),
            _ if !HANDLES.contains(&base) => Kind::Plain,
            _ if is_array => Kind::Handles,
            _ if stars == 0 => Kind::Handle,
            ("Message", _) if self.ends_in(&["recv"]) => Kind::UpdatedHandle,
            _ if self.ends_in(&["_free", "_commit", "_close", "_disconnect", "_finalize"])
                || self.ends_in(&["_Cancel", "_Start", "_Test", "_Wait"]) =>
            {
                Kind::UpdatedHandle
            }
            _ => Kind::NewHandle,
        }
    }

    fn role(self, buffer: &Parameter) -> Role {
        let name = self.name().to_lowercase();
        let datatype = self.after(buffer).iter().find(|it| it.base == "Datatype");
        let next = self.after(buffer).first().map(|it| it.name);
        match datatype {
            _ if matches!(next, Some("size" | "partitions")) => Role::Memory,
            _ if matches!(next, Some("insize" | "outsize")) => Role::Staged,
            None => Role::Address,
            Some(datatype) if !datatype.brackets.is_empty() => Role::Staged,
            // The buffers of a reduction share a datatype, with each other and with all ranks.
            _ if self.typed("Op").is_some() && self.typed("Win").is_none() => Role::Staged,
            _ if name.contains("alltoall") => Role::Blocks,
            _ if name.contains("gather") && buffer.name == "recvbuf" => Role::Blocks,
            _ if name.contains("scatter") && buffer.name == "sendbuf" => Role::Blocks,
            _ => Role::Block,
        }
    }
}
