//! Renders the entry points of the Fortran library, in C. Each converts its arguments with the
//! helpers in `fortran/`, and calls the C function of its name.

use std::collections::HashMap;

use super::interfaces::predefined;
use super::{Binding, Kind, Method, Role, bindings};
use crate::header::{c_type, parameter};
use crate::table::{Abi, Parameter, Table};

/// The `MPI_` entries, or with the `prefix` `P` their twins.
pub fn render(table: &Table, prefix: &str) -> String {
    let (header, methods) = match table.abi {
        Abi::Standard => ("standard.h", &[Method::Classic, Method::F08][..]),
        Abi::Mpich => ("mpich.h", &[Method::Classic][..]),
    };
    let mut text =
        format!("/* Generated from the tables in mpi/abi. */\n#include \"{header}\"\n\n");
    for variant in &table.fortran_variants {
        let list = variant.parameters.iter().map(|it| match it.base.contains("_function") {
            true => format!("Procedure {}", it.name),
            false => parameter(it),
        });
        text +=
            &format!("int {}({});\n", variant.fortran_entry(), list.collect::<Vec<_>>().join(", "));
    }
    // Without a buffer the methods mostly pass the same bytes, and then share the code.
    let mut defined = HashMap::new();
    for binding in methods.iter().flat_map(|&method| bindings(table, method)) {
        let symbol = match binding.takes_descriptors() {
            true => binding.specific(prefix),
            false => binding.specific(prefix).to_lowercase() + "_",
        };
        let returns = c_type(binding.function.returns.unwrap_or("void"));
        let definition = Entry::new(binding).render(prefix);
        text += &match defined.entry(definition.clone()).or_insert(symbol.clone()) {
            first if *first != symbol => format!("ALIAS({symbol}, {first});\n"),
            _ => format!("\n{returns} {symbol}{definition}"),
        };
        for alias in aliases(binding, &symbol, table.abi) {
            text += &format!("ALIAS({alias}, {symbol});\n");
        }
    }
    text
}

/// The other names of the entry `symbol`.
fn aliases(binding: Binding, symbol: &str, abi: Abi) -> Vec<String> {
    let has_cptr = binding.method == Method::Classic && binding.named("baseptr").is_some();
    let names = [symbol.to_owned()].into_iter().chain(has_cptr.then(|| format!("{symbol}cptr_")));
    names.flat_map(|name| spellings(name, abi)).skip(1).collect()
}

/// The symbols that a procedure may have, if `name` is gfortran's.
fn spellings(name: String, abi: Abi) -> Vec<String> {
    let bare = name.trim_end_matches('_').to_owned();
    match abi {
        Abi::Standard => vec![name],
        // The program may come from any compiler.
        Abi::Mpich => vec![name.clone(), name + "_", bare.to_uppercase(), bare],
    }
}

/// The other names of the procedures in `library.c`, which includes them.
pub fn library_aliases(table: &Table) -> String {
    let callbacks = predefined(table).filter(|_| table.abi == Abi::Mpich).map(|(name, _)| name);
    let aliases = |name: &str| {
        let symbol = format!("mpi_{}_", name.to_lowercase());
        let names = [symbol.clone(), format!("p{symbol}")].map(|it| spellings(it, table.abi));
        let alias = |alias: &String| format!("ALIAS({alias}, {symbol});\n");
        // C's callback of that name is a macro.
        format!("#undef MPI_{name}\n") + &names.concat()[1..].iter().map(alias).collect::<String>()
    };
    callbacks.chain(["F_SYNC_REG"]).map(aliases).collect()
}

/// A C function as it is put together.
struct Entry<'a> {
    binding: Binding<'a>,
    parameters: Vec<String>,
    /// The lengths of the strings, which Fortran passes after all else.
    lengths: Vec<String>,
    before: Vec<String>,
    /// What is passed to the C function, by the name of its parameter.
    passed: HashMap<&'a str, String>,
    /// A buffer that has to be contiguous.
    memory: Option<&'a str>,
    after: Vec<String>,
}

impl<'a> Entry<'a> {
    fn new(binding: Binding<'a>) -> Self {
        let [parameters, lengths, before, after] = Default::default();
        let passed = HashMap::new();
        let mut entry = Self { binding, parameters, lengths, before, passed, memory: None, after };
        for (parameter, kind) in binding.arguments() {
            entry.convert(parameter, kind);
        }
        for (parameter, kind) in binding.arguments() {
            if let (Kind::Buffer(role), Method::F08) = (kind, binding.method) {
                entry.describe(parameter, role);
            }
        }
        entry
    }

    fn render(mut self, prefix: &str) -> String {
        let Binding { function, is_variant, .. } = self.binding;
        let callee = if is_variant {
            function.fortran_entry()
        } else {
            format!("{prefix}{}", function.name)
        };
        let passed: Vec<_> = function.parameters.iter().map(|it| &*self.passed[it.name]).collect();
        let mut call = format!("{callee}({})", passed.join(", "));
        if let Some(buffer) = self.memory {
            let given = |name| self.passed.get(name).filter(|it| !it.starts_with('&'));
            let scope = ["comm", "win"].map(|it| given(it).map_or("0", String::as_str));
            let (name, scope) = (&function.name, scope.join(", "));
            call = format!(
                "is_contiguous({buffer}) || is_empty({buffer}) ? {call} : farside_fortran_refuse({name:?}, {scope})"
            );
        }
        if self.binding.has_ierror() {
            call.insert_str(0, "int code = ");
            self.parameters.push("MPI_Fint *ierror".into());
            self.after.push("if (ierror) *ierror = code".into());
        } else if function.returns.is_some() {
            call.insert_str(0, "return ");
        }
        let list = [self.parameters, self.lengths].concat().join(", ");
        let body = [self.before, vec![call], self.after].concat().join(";\n    ");
        format!("({}) {{\n    {body};\n}}\n", if list.is_empty() { "void" } else { &list })
    }

    fn convert(&mut self, parameter: &'a Parameter, kind: Kind) {
        let Parameter { name, base, .. } = *parameter;
        let (binding, c_type) = (self.binding, c_type(base));
        let (takes, passed) = match kind {
            Kind::Absent => return drop(self.passed.insert(name, "0".into())),
            Kind::Plain if parameter.stars == 0 && parameter.brackets.is_empty() => {
                (&*c_type, format!("*{name}"))
            }
            Kind::Plain => ("void", name.into()),
            Kind::Handle => ("MPI_Fint", format!("to_{base}(*{name})")),
            // A failed open gives the null handle, which may be 0.
            Kind::NewHandle if base == "File" => {
                self.around(
                    format!("MPI_File {name}_ = MPI_FILE_NULL"),
                    format!("*{name} = from_File({name}_)"),
                );
                ("MPI_Fint", format!("&{name}_"))
            }
            Kind::NewHandle => {
                self.around(
                    format!("{c_type} {name}_ = 0"),
                    format!("if ({name}_) *{name} = from_{base}({name}_)"),
                );
                ("MPI_Fint", format!("&{name}_"))
            }
            Kind::UpdatedHandle => {
                self.around(
                    format!("{c_type} {name}_before = to_{base}(*{name}), {name}_ = {name}_before"),
                    format!("if ({name}_ != {name}_before) *{name} = from_{base}({name}_)"),
                );
                ("MPI_Fint", format!("&{name}_"))
            }
            Kind::Handles => {
                let reads = if base == "Datatype" && !parameter.constant { "NULL" } else { name };
                let writes = if parameter.constant { "NULL" } else { name };
                self.around(
                    format!("LEND({base}, {name}, {reads}, {})", self.length(name)),
                    format!("RETURN({base}, {name}, {writes})"),
                );
                ("MPI_Fint", format!("{name}_"))
            }
            Kind::Status => ("MPI_Status", format!("to_status({name})")),
            Kind::Text if binding.takes_descriptors() => {
                let text = format!("to_text({name}->base_addr, {name}->elem_len, false)");
                self.around(format!("char *{name}_ = {text}"), format!("free({name}_)"));
                ("CFI_cdesc_t", format!("{name}_"))
            }
            Kind::Text => {
                let trims_start = matches!(name, "key" | "value" | "filename");
                self.around(
                    format!("char *{name}_ = to_text({name}, {name}_length, {trims_start})"),
                    format!("free({name}_)"),
                );
                ("char", format!("{name}_"))
            }
            Kind::Answer => {
                self.around(
                    format!("Answer {name}_"),
                    format!("from_answer({name}_, {name}, {name}_length)"),
                );
                ("char", format!("unanswered({name}_)"))
            }
            Kind::Room => {
                self.around(
                    format!("int {name}_ = to_room(*{name})"),
                    format!("*{name} = from_room({name}_)"),
                );
                ("int", format!("&{name}_"))
            }
            Kind::Command => {
                assert!(binding.function.implementation.is_none(), "{name} is not converted");
                ("char", format!("((void){name}, NULL)"))
            }
            Kind::Index => {
                let (number, places) =
                    if name == "index" { (name, "1") } else { ("outcount", "outcount_") };
                self.around(
                    format!("int {number}_ = MPI_UNDEFINED"),
                    format!("*(int *){number} = {number}_"),
                );
                self.after.push(format!("count_from_one({name}, {places})"));
                self.passed.insert(number, format!("&{number}_"));
                ("int", name.into())
            }
            Kind::Weights => ("int", format!("to_weights({name})")),
            Kind::Procedure => ("void", format!("(Procedure){name}")),
            Kind::Detached => {
                let give = match binding.method {
                    Method::Classic => format!("(void){name}"),
                    Method::F08 => format!("*{name} = from_address({name}_)"),
                };
                self.around(format!("void *{name}_ = NULL"), give);
                ("void *", format!("&{name}_"))
            }
            Kind::Buffer(_) if binding.method == Method::Classic => {
                ("void", format!("to_address({name})"))
            }
            Kind::Buffer(_) => ("CFI_cdesc_t", format!("to_address({name}->base_addr)")),
        };
        self.parameters.push(format!("{takes} *{name}"));
        self.passed.entry(name).or_insert(passed);
        if takes == "char" && kind != Kind::Command {
            self.lengths.push(format!("size_t {name}_length"));
        } else if kind == Kind::Command {
            self.lengths.push(format!("size_t {name}_length __attribute__((unused))"));
        }
    }

    fn around(&mut self, before: String, after: String) {
        self.before.push(before);
        self.after.push(after);
    }

    /// How many handles the array `name` has.
    fn length(&self, name: &str) -> String {
        let binding = self.binding;
        if let Some(count) =
            ["count", "incount", "max_datatypes"].iter().find_map(|it| binding.named(it))
        {
            return format!("*{}", count.name);
        }
        let buffer = if binding.method == Method::F08 { "sendbuf->base_addr" } else { "sendbuf" };
        match (binding.name().contains("eighbor"), name == "sendtypes") {
            (true, outgoing) => format!("count_neighbours(to_Comm(*comm), {outgoing})"),
            (false, true) => {
                format!("to_address({buffer}) == MPI_IN_PLACE ? 0 : count_peers(to_Comm(*comm))")
            }
            (false, false) => "count_peers(to_Comm(*comm))".into(),
        }
    }

    /// Whether this rank uses a `buffer` of a reduction, unless every rank does.
    fn use_of(&self, buffer: &str) -> Option<&'static str> {
        let is_exclusive = self.binding.name().contains("xscan");
        match (buffer, self.binding.named("root").is_some()) {
            ("recvbuf", true) => Some("is_root(*root, to_Comm(*comm))"),
            ("sendbuf", true) => Some("*root >= 0"),
            ("recvbuf", false) if is_exclusive => Some(
                "!is_root(0, to_Comm(*comm)) || to_address(sendbuf->base_addr) == MPI_IN_PLACE",
            ),
            _ => None,
        }
    }

    /// Changes the arguments that describe `buffer`, so that they serve for an array section too.
    fn describe(&mut self, buffer: &'a Parameter, role: Role) {
        let (name, following) = (buffer.name, self.binding.after(buffer));
        let datatype = following.iter().find(|it| it.base == "Datatype" && it.brackets.is_empty());
        let count = following.iter().find(|it| it.name.ends_with("count"));
        let (kind, count, datatype) = match role {
            Role::Address => return,
            Role::Memory => return self.memory = Some(name),
            // A count that does not follow the buffer at once is another buffer's.
            Role::Block => ("BLOCK", count.filter(|it| it.name == following[0].name), datatype),
            Role::Blocks => ("BLOCKS", count.filter(|it| it.name == following[0].name), datatype),
            // Only a reduction's `count` tells how much of the buffer is used.
            Role::Staged if count.is_some_and(|it| it.name == "count") => {
                ("STAGED", count, datatype)
            }
            Role::Staged => ("STAGED", None, None),
        };
        let mut given_count = count.map_or("1", |it| &self.passed[it.name]).to_owned();
        if let Some(is_used) = self.use_of(name).filter(|_| role == Role::Staged) {
            given_count = format!("is_contiguous({name}) || {is_used} ? {given_count} : 0");
        }
        let given_type = datatype.map_or("MPI_DATATYPE_NULL", |it| &self.passed[it.name]);
        self.before.push(format!(
            "Buffer {name}_ = to_buffer({name}, {given_count}, {given_type}, {kind})"
        ));
        self.passed.insert(name, format!("{name}_.address"));
        self.passed.extend(datatype.map(|it| (it.name, format!("{name}_.datatype"))));
        self.passed.extend(
            count.filter(|_| role != Role::Staged).map(|it| (it.name, format!("{name}_.count"))),
        );
        if role != Role::Block {
            let request =
                if self.binding.typed("Request").is_some() { "&request_" } else { "NULL" };
            let release =
                format!("if ({name}_.stage) farside_fortran_unstage({name}_.stage, {request})");
            self.after.insert(0, release);
        }
    }
}
