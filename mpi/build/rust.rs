//! Renders the Rust side: the constants, and one exported function for each C name.
//!
//! An export has the table's types and passes its arguments on in order, so the compiler checks
//! every implementation against the table.

use crate::table::{Constant, Form, Function, HANDLES, Parameter, Section, Table};

pub fn constants(table: &Table) -> String {
    let (mut text, mut handles, mut classes) = (String::new(), String::new(), String::new());
    for Section { title, items } in &table.constants {
        let exported = title.strip_prefix("extern ");
        for constant @ Constant { name, value } in items {
            let (title, full_name) = (exported.unwrap_or(title), constant.full_name());
            let pointer = |to| (format!("*mut {to}"), format!("{value}_isize as _"));
            let (kind, value) = match title.strip_suffix(" *") {
                Some(to @ ("void" | "int" | "Status")) => pointer(scalar(to)),
                _ if exported.is_some() => pointer("c_void"),
                _ if matches!(title, "int" | "Offset") => (scalar(title).into(), value.to_string()),
                _ if HANDLES.contains(&title) => (title.into(), format!("{title}({value})")),
                _ => continue,
            };
            let name =
                format!("{}{name}", if name.starts_with(char::is_numeric) { "_" } else { "" });
            text += &format!("/// `{full_name}`.\npub const {name}: {kind} = {value};\n");
            if exported.is_some() {
                text += &format!(
                    "#[unsafe(no_mangle)]\nstatic {full_name}: Sentinel<c_void> = Sentinel({name} as _);\n"
                );
            } else if HANDLES.contains(&title) {
                handles += &format!("    ({title}::KIND, {name}.bits(), {full_name:?}),\n");
            } else if full_name.contains("_ERR_") {
                classes += &format!("    ({name}, {full_name:?}),\n");
            }
        }
    }
    text + &format!(
        "/// The kind, bits and name of each predefined handle.\n\
         pub(crate) const HANDLE_NAMES: &[(u8, usize, &str)] = &[\n{handles}];\n\
         /// Each predefined error class, with its name.\n\
         pub(crate) const CLASS_NAMES: &[(c_int, &str)] = &[\n{classes}];\n"
    )
}

pub fn exports(table: &Table) -> String {
    let mut text = String::new();
    for function in table.chapters.iter().flat_map(|chapter| &chapter.items) {
        let parameters = parameters(function, &table.callbacks);
        let (returns, mut body) = (scalar(function.returns.unwrap_or("int")), body(function));
        if function.implementation.is_some() && function.returns.is_none() {
            let general = function.name.to_lowercase();
            text += &ways(function, &general, &parameters, &body);
            body = choice(function, &general);
        }
        // The twins do not call each other, so that either can be replaced. The compiler folds them into one.
        for prefix in function.prefixes() {
            text += &export(&format!("{prefix}{}", function.name), &parameters, returns, &body);
        }
    }
    for variant in &table.fortran_variants {
        let parameters = parameters(variant, &table.fortran_callbacks);
        // Where C's callback takes the address of a handle, Fortran's takes that of an integer.
        let integers = |text: String, it: &&str| text.replace(&format!("*mut {it}"), "*mut c_int");
        let parameters = match variant.parameters.iter().any(|it| it.base.contains("_function")) {
            true => {
                ["Comm", "Datatype", "File", "Session", "Win"].iter().fold(parameters, integers)
            }
            false => parameters,
        };
        text += &export(&variant.fortran_entry(), &parameters, "c_int", &body(variant));
    }
    text
}

/// The `general` way to do the work of `function`, and one that times it. Either has the export's own signature,
/// so that the export only jumps there.
fn ways(function: &Function, general: &str, parameters: &str, body: &str) -> String {
    let (name, names) = (&function.name, names(function));
    let timer = match name.starts_with("MPI_Win_flush") {
        true => format!("Announced::new({name:?})"),
        false => format!("time({name:?}, {})", scope(function)),
    };
    format!(
        "#[inline(never)]\nunsafe extern \"C\" fn {general}({parameters}) -> c_int {{\n    {body}\n}}\n\
         #[cold]\n#[inline(never)]\nunsafe extern \"C\" fn timed_{general}({parameters}) -> c_int {{\n    \
         let _call = {timer};\n    {SAFETY}\n    unsafe {{ {general}({names}) }}\n}}\n"
    )
}

/// The body of an export, which tries its shortcut if it has one, and then takes one of those ways.
fn choice(function: &Function, general: &str) -> String {
    let names = names(function);
    let way = format!("if is_timed() {{ timed_{general}({names}) }} else {{ {general}({names}) }}");
    match function.implementation.and_then(|ways| ways.split_once(" or ")) {
        Some((shortcut, _)) => {
            format!("{SAFETY}\n    unsafe {{ crate::{shortcut}({names}, |{names}| {way}) }}")
        }
        None => format!("{SAFETY}\n    unsafe {{ {way} }}"),
    }
}

fn names(function: &Function) -> String {
    Vec::from_iter(function.parameters.iter().map(|p| p.name)).join(", ")
}

fn export(name: &str, parameters: &str, returns: &str, body: &str) -> String {
    format!(
        "#[unsafe(no_mangle)]\nunsafe extern \"C\" fn {name}({parameters}) -> {returns} {{\n    {body}\n}}\n"
    )
}

fn parameters(function: &Function, callbacks: &[Function]) -> String {
    let list =
        function.parameters.iter().map(|p| format!("{}: {}", p.name, raw_type(p, callbacks)));
    list.collect::<Vec<_>>().join(", ")
}

const SAFETY: &str = "// SAFETY: the program keeps MPI's rules for these arguments.";

fn body(function: &Function) -> String {
    let (name, scope) = (&function.name, scope(function));
    let Some(path) = function.implementation.and_then(|path| path.rsplit(" or ").next()) else {
        return format!("unsupported({name:?}, {scope})");
    };
    let mut arguments: Vec<_> = function.parameters.iter().map(argument).collect();
    if let Some(Form { name, added, .. }) = function.form {
        let added = arguments.split_off(arguments.len() - added.len()).join(", ");
        arguments.push(format!("crate::collective::{name}({added})"));
    }
    let call = format!("unsafe {{ crate::{path}({}) }}", arguments.join(", "));
    let call = match function.returns {
        Some(_) => call,
        None => format!("guard({name:?}, {scope}, move || {call})"),
    };
    format!("{SAFETY}\n    {call}")
}

/// Whose error handler hears of a failure: that of the first window, communicator or file passed.
fn scope(function: &Function) -> String {
    let object = function
        .parameters
        .iter()
        .find(|p| matches!(p.base, "Win" | "Comm" | "File") && p.stars == 0);
    match object {
        Some(Parameter { base, name, .. }) => format!("Scope::{base}({name})"),
        None if function.name.starts_with("MPI_T_") => "Scope::Tool".into(),
        None => "Scope::Process".into(),
    }
}

/// Strings and pointers to one value are checked here; buffers and arrays come with a count, and stay raw.
fn argument(parameter: &Parameter) -> String {
    let Parameter { name, base, constant, nullable, .. } = *parameter;
    let single = parameter.stars == 1 && parameter.brackets.is_empty();
    if !single || base == "void" || base.contains("_function") {
        name.into()
    } else if nullable {
        format!("Out::optional({name})")
    } else if !constant {
        format!("Out::new({name}, {name:?})?")
    } else if base == "char" {
        format!("argument::string({name}, {name:?})?")
    } else {
        format!("argument::value({name}, {name:?})?")
    }
}

fn raw_type(parameter: &Parameter, callbacks: &[Function]) -> String {
    let callback = callbacks.iter().find(|callback| callback.name[4..] == *parameter.base);
    if let Some(Function { parameters, variadic, returns, .. }) = callback {
        let list: Vec<_> = parameters.iter().map(|p| raw_type(p, callbacks)).collect();
        let ellipsis = if *variadic { ", ..." } else { "" };
        let returns = returns.filter(|&name| name != "void").map_or("()", scalar);
        return format!(
            "Option<unsafe extern \"C\" fn({}{ellipsis}) -> {returns}>",
            list.join(", ")
        );
    }
    let pointer = if parameter.constant { "*const " } else { "*mut " };
    match parameter.brackets {
        "[][3]" => format!("{pointer}[{}; 3]", scalar(parameter.base)),
        brackets => {
            pointer.repeat(parameter.stars + usize::from(!brackets.is_empty()))
                + scalar(parameter.base)
        }
    }
}

fn scalar(name: &str) -> &str {
    match name {
        "int" | "Fint" | "T_cb_safety" | "T_source_order" => "c_int",
        "char" => "c_char",
        "void" => "c_void",
        "double" => "f64",
        "Offset" => "i64",
        "F08_status" => "Status",
        "Address" => "*mut c_void",
        _ if name.starts_with("T_") => "*mut c_void",
        _ => name,
    }
}
