//! Renders `mpi.h`.

use crate::table::{CONVERSIONS, Constant, Function, HANDLES, Parameter, Section, Table};

const TOOL_HANDLES: [&str; 6] = [
    "T_enum",
    "T_cvar_handle",
    "T_pvar_handle",
    "T_pvar_session",
    "T_event_registration",
    "T_event_instance",
];
const ENUMS: [&str; 2] = ["T_cb_safety", "T_source_order"];

pub fn render(table: &Table) -> String {
    let (enums, macros): (Vec<_>, Vec<_>) =
        table.constants.iter().partition(|section| ENUMS.contains(&section.title));
    let handles = HANDLES.map(|name| format!("typedef struct MPI_ABI_{name} *MPI_{name};\n"));
    let tool_handles =
        TOOL_HANDLES.map(|name| format!("typedef struct MPI_{name}_t *MPI_{name};\n"));
    let types: String =
        handles.into_iter().chain(tool_handles).chain(enums.into_iter().map(enumeration)).collect();
    let callbacks: String =
        table.callbacks.iter().map(|f| format!("typedef {};\n", prototype(f, ""))).collect();
    let conversions = table.chapters.iter().filter(|chapter| chapter.title == CONVERSIONS);
    include_str!("../abi/mpi.h.in")
        .replace("@TYPES@", &types)
        .replace("@CALLBACKS@", &callbacks)
        .replace("@CONSTANTS@", &macros.into_iter().map(defines).collect::<String>())
        .replace("@FUNCTIONS@", &table.chapters.iter().map(declarations).collect::<String>())
        .replace(
            "@CONVERSIONS@",
            &conversions.flat_map(|c| &c.items).map(inline).collect::<String>(),
        )
}

pub fn c_type(name: &str) -> String {
    match name {
        "Address" => "void".into(),
        _ if name.starts_with(char::is_uppercase) => format!("MPI_{name}"),
        _ => name.into(),
    }
}

fn enumeration(Section { title, items }: &Section<Constant>) -> String {
    let members: Vec<_> =
        items.iter().map(|Constant { name, value }| format!("    MPI_{name} = {value}")).collect();
    format!("\ntypedef enum MPI_{title} {{\n{}\n}} MPI_{title};\n", members.join(",\n"))
}

fn defines(Section { title, items }: &Section<Constant>) -> String {
    let define = |Constant { name, value }: &Constant| match *title {
        "int" if name.starts_with("X_") => format!("#define MPI{name} {value}\n"),
        "int" if value.starts_with('-') => format!("#define MPI_{name} ({value})\n"),
        "int" => format!("#define MPI_{name} {value}\n"),
        _ => format!("#define MPI_{name} (({}){value})\n", c_type(title)),
    };
    items.iter().map(define).collect()
}

fn declarations(chapter: &Section<Function>) -> String {
    let twins = |function: &Function| {
        let note = if function.implementation.is_some() { "" } else { " /* unsupported */" };
        format!("{};{note}\n{};\n", prototype(function, ""), prototype(function, "P"))
    };
    format!("\n/* {} */\n{}", chapter.title, chapter.items.iter().map(twins).collect::<String>())
}

/// A conversion and its twin, in terms of the ABI.
fn inline(function: &Function) -> String {
    let callee = match function.returns {
        Some(_) => format!("P{}", function.name.replace("c2f", "toint").replace("f2c", "fromint")),
        None => "farside_convert_status".into(),
    };
    let names: Vec<_> = function.parameters.iter().map(|parameter| parameter.name).collect();
    let body = format!("{{ return {callee}({}); }}", names.join(", "));
    ["", "P"].map(|p| format!("FARSIDE_INLINE {} {body}\n", prototype(function, p))).concat()
}

fn prototype(function: &Function, prefix: &str) -> String {
    let mut list: Vec<_> = function.parameters.iter().map(parameter).collect();
    if function.variadic {
        list.push("...".into());
    } else if list.is_empty() {
        list.push("void".into());
    }
    format!(
        "{} {prefix}{}({})",
        c_type(function.returns.unwrap_or("int")),
        function.name,
        list.join(", ")
    )
}

pub fn parameter(parameter: &Parameter) -> String {
    let Parameter { name, base, stars, brackets, .. } = parameter;
    let qualifier = if parameter.constant { "const " } else { "" };
    // GCC warns if an array parameter gets an address as low as MPI_UNWEIGHTED.
    let (stars, brackets) = if name.ends_with("weights") { (1, "") } else { (*stars, *brackets) };
    format!("{qualifier}{} {}{name}{brackets}", c_type(base), "*".repeat(stars))
}
