//! Renders `mpi.h`.

use crate::table::{Abi, CONVERSIONS, Constant, Function, HANDLES, Parameter, Section, Table};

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
    let handles = HANDLES.iter().chain(&TOOL_HANDLES);
    let handles = handles.map(|name| format!("typedef {}MPI_{name};\n", handle(name, table.abi)));
    let types: String = handles.chain(enums.into_iter().map(enumeration)).collect();
    let callbacks = table.callbacks.iter().map(|f| format!("typedef {};\n", prototype(f, "")));
    let synonyms = ["Comm", "File", "Session", "Win"]
        .map(|it| format!("typedef MPI_{it}_errhandler_function MPI_{it}_errhandler_fn;\n"));
    let callbacks: String = callbacks.chain(synonyms).collect();
    let conversions = table.chapters.iter().filter(|chapter| chapter.title == CONVERSIONS);
    let template = match table.abi {
        Abi::Standard => include_str!("../abi/mpi.h.in"),
        Abi::Mpich => include_str!("../abi/mpich/mpi.h.in"),
    };
    template
        .replace("@TYPES@", &types)
        .replace("@CALLBACKS@", &callbacks)
        .replace("@CONSTANTS@", &macros.into_iter().map(defines).collect::<String>())
        .replace("@FUNCTIONS@", &table.chapters.iter().map(declarations).collect::<String>())
        .replace(
            "@CONVERSIONS@",
            &conversions.flat_map(|c| &c.items).map(inline).collect::<String>(),
        )
}

/// The type of a handle. The tags are those of the ABI, because C++ puts them into the names of functions.
fn handle(name: &str, abi: Abi) -> String {
    match (abi, name.starts_with("T_")) {
        (Abi::Standard, false) => format!("struct MPI_ABI_{name} *"),
        (Abi::Standard, true) => format!("struct MPI_{name}_t *"),
        (Abi::Mpich, false) if name == "File" => "struct ADIOI_FileD *".into(),
        (Abi::Mpich, false) => "int ".into(),
        (Abi::Mpich, true) => format!("struct MPIR_{name}_s *"),
    }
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
    let define = |constant: &Constant| {
        let (name, value) = (constant.full_name(), constant.value);
        match (*title, title.strip_prefix("extern ")) {
            (_, Some(base)) => format!("extern {} const {name};\n", c_type(base)),
            ("int", _) if value.starts_with('-') => format!("#define {name} ({value})\n"),
            ("int", _) => format!("#define {name} {value}\n"),
            // The function has the type already.
            ("Copy_function *", _) if value.starts_with("MPI") => {
                format!("#define {name} {value}\n")
            }
            _ => format!("#define {name} (({}){value})\n", c_type(title)),
        }
    };
    items.iter().map(define).collect()
}

fn declarations(chapter: &Section<Function>) -> String {
    let twins = |function: &Function| {
        let note = if function.implementation.is_some() { "" } else { " /* unsupported */" };
        let prefixes = function.prefixes().iter().zip([note, ""]);
        prefixes.map(|(p, note)| format!("{};{note}\n", prototype(function, p))).collect::<String>()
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
    // GCC warns if an array parameter gets an address as low as MPI_UNWEIGHTED, or MPICH's MPI_STATUSES_IGNORE.
    let is_pointer = name.ends_with("weights") || name.ends_with("statuses");
    let (stars, brackets) = if is_pointer { (1, "") } else { (*stars, *brackets) };
    format!("{qualifier}{} {}{name}{brackets}", c_type(base), "*".repeat(stars))
}
