//! Renders what Fortran programs compile against: `mpif.h`, and the source of the modules.

use std::collections::BTreeMap;

use super::{Binding, Kind, Method, bindings, is_logical};
use crate::table::{Constant, Function, HANDLES, Parameter, Table, full_name};

/// What `mpif.h` and the modules have, and C lacks.
const INTEGERS: [(&str, i64); 8] = [
    ("STATUS_SIZE", 8),
    ("SOURCE", 1),
    ("TAG", 2),
    ("ERROR", 3),
    ("INTEGER_KIND", 4),
    ("ADDRESS_KIND", 8),
    ("OFFSET_KIND", 8),
    ("COUNT_KIND", 8),
];

/// The name, C type and value of each constant that is a number in Fortran.
fn numbers(table: &Table) -> impl Iterator<Item = (String, &str, i64)> {
    let sections = table
        .constants
        .iter()
        .filter(|it| ["int", "Offset"].contains(&it.title) || HANDLES.contains(&it.title));
    let standard = sections.flat_map(|section| {
        let shared = section
            .items
            .iter()
            .filter(|it| !it.name.starts_with("T_") && !it.name.starts_with("F_"));
        shared.map(|Constant { name, value }| {
            let value =
                value.strip_prefix("0x").map_or(value.parse(), |it| i64::from_str_radix(it, 16));
            // The longest string has no terminator.
            (*name, section.title, value.expect("a number") - i64::from(name.starts_with("MAX_")))
        })
    });
    let all = INTEGERS.into_iter().map(|(name, value)| (name, "int", value)).chain(standard);
    all.map(|(name, base, value)| (full_name(name), base, value))
}

/// The name and the type of each predefined callback.
pub fn predefined(table: &Table) -> impl Iterator<Item = (&str, &str)> {
    let sections = table.constants.iter().filter(|section| section.title.contains("_function"));
    sections.flat_map(|section| {
        section.items.iter().map(|it| (it.name, section.title.trim_end_matches(" *")))
    })
}

fn classic_callbacks(table: &Table) -> String {
    let names = predefined(table).filter(|(_, base)| !base.ends_with("_c"));
    names.map(|(name, _)| format!("      external MPI_{name}\n")).collect()
}

/// It is valid in fixed form and in free form.
pub fn include_file(table: &Table) -> String {
    let constants = numbers(table).map(|(name, base, value)| {
        format!(
            "      {} {name}\n      parameter ({name}={value})\n",
            scalar(base, Method::Classic)
        )
    });
    let functions = bindings(table, Method::Classic).into_iter().filter_map(|it| {
        let (name, returns) = (it.name(), scalar(it.function.returns?, it.method));
        Some(format!("      {returns} {name}, P{name}\n      external {name}, P{name}\n"))
    });
    include_str!("../../fortran/mpif.h.in")
        .replace("@CONSTANTS@", &constants.collect::<String>())
        .replace("@SENTINELS@", include_str!("../../fortran/sentinels.inc"))
        .replace("@PROCEDURES@", &(classic_callbacks(table) + &functions.collect::<String>()))
}

pub fn modules(table: &Table) -> String {
    let constants = |handles: bool, method| -> String {
        let chosen = numbers(table).filter(|(_, base, _)| HANDLES.contains(base) == handles);
        let define = |(name, base, value)| match method {
            Method::F08 => {
                format!("  type(MPI_{base}), parameter :: {name} = MPI_{base}({value})\n")
            }
            Method::Classic => {
                format!("  {}, parameter :: {name} = {value}\n", scalar(base, method))
            }
        };
        chosen.map(define).collect()
    };
    let for_handles = |pattern: &str| HANDLES.map(|name| pattern.replace("HANDLE", name)).concat();
    // MPI-1's callbacks are not in `mpi_f08`.
    let is_current = |base: &str| !["Copy_function", "Delete_function"].contains(&base);
    let callbacks =
        table.fortran_callbacks.iter().filter(|it| is_current(&it.name[4..])).map(callback);
    let predefined = predefined(table).filter(|(_, base)| is_current(base));
    let predefined =
        predefined.map(|(name, base)| format!("  procedure(MPI_{base}) :: MPI_{name}\n"));
    let twins = |text: &str| {
        let names = ["interface MPI_", "subroutine MPI_", "'MPI_"];
        text.to_owned()
            + &names
                .iter()
                .fold(text.to_owned(), |text, it| text.replace(it, &it.replace('M', "PM")))
    };
    let template = expand(include_str!("../../fortran/modules.f90.in"), "@EACH@\n", for_handles);
    expand(&template, "@TWINS@\n", twins)
        .replace("@CONSTANTS@", &constants(false, Method::Classic))
        .replace("@SENTINELS@", include_str!("../../fortran/sentinels.inc"))
        .replace(
            "@MPI@",
            &[constants(true, Method::Classic), classic_callbacks(table), classic(table)].concat(),
        )
        .replace("@CALLBACKS@", &callbacks.collect::<String>())
        .replace(
            "@MPI_F08@",
            &[constants(true, Method::F08), predefined.collect(), generics(table)].concat(),
        )
}

/// Replaces what lies between each pair of `mark`s.
fn expand(template: &str, mark: &str, with: impl Fn(&str) -> String) -> String {
    let parts = template.split(mark).enumerate();
    parts.map(|(index, part)| if index % 2 == 1 { with(part) } else { part.into() }).collect()
}

fn interface(name: &str, bodies: &str) -> String {
    format!("  interface {name}\n{bodies}  end interface\n")
}

/// The interfaces of `use mpi`. A call that returns memory does so as an integer or as a `c_ptr`.
fn classic(table: &Table) -> String {
    let declare = |binding: Binding, prefix| {
        let (name, body) = (binding.specific(prefix), procedure(binding, prefix));
        if binding.named("baseptr").is_none() {
            return interface("", &body);
        }
        let pointers = [Method::Classic, Method::F08].map(|it| scalar("Address", it));
        let mut twin = body.replacen(&name, &format!("{name}_cptr"), 1);
        twin = twin.replace(
            &format!("{} :: baseptr", pointers[0]),
            &format!("{} :: baseptr", pointers[1]),
        );
        interface(&name, &(body + &twin))
    };
    bindings(table, Method::Classic)
        .into_iter()
        .flat_map(|it| ["", "P"].map(|p| declare(it, p)))
        .collect()
}

/// The interfaces of `mpi_f08`. A large-count form joins its plain form, if a call can tell them apart.
fn generics(table: &Table) -> String {
    let mut generics = BTreeMap::<_, Vec<_>>::new();
    for binding in bindings(table, Method::F08) {
        let has_callback = binding.arguments().any(|(_, kind)| kind == Kind::Procedure);
        let name =
            if has_callback { binding.name() } else { binding.name().trim_end_matches("_c") };
        let forms = generics.entry(name).or_default();
        if forms.iter().all(|&plain| declarations(plain) != declarations(binding)) {
            forms.push(binding);
        }
    }
    let declare = |(name, forms): (_, &Vec<Binding>), prefix| {
        interface(
            &format!("{prefix}{name}"),
            &forms.iter().map(|&it| procedure(it, prefix)).collect::<String>(),
        )
    };
    generics.iter().flat_map(|generic| ["", "P"].map(|prefix| declare(generic, prefix))).collect()
}

fn procedure(binding: Binding, prefix: &str) -> String {
    let name = binding.specific(prefix);
    let suffix = if binding.takes_descriptors() {
        format!(" bind(C, name='{name}')")
    } else {
        String::new()
    };
    let returns = binding.function.returns.map(|it| scalar(it, binding.method));
    body(&name, returns, &declarations(binding), &suffix)
}

/// Each dummy argument has its name and its declaration.
fn body(name: &str, returns: Option<String>, dummies: &[(&str, String)], suffix: &str) -> String {
    let unit = if returns.is_some() { "function" } else { "subroutine" };
    let names = dummies.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    let result = returns.map(|returns| format!("{returns} :: {name}"));
    let lines =
        dummies.iter().map(|(_, line)| line).chain(&result).map(|line| format!("      {line}\n"));
    format!(
        "    {unit} {name}({names}){suffix}\n      import\n{}    end {unit}\n",
        lines.collect::<String>()
    )
}

fn callback(function: &Function) -> String {
    let declare = |it: &Parameter| match it.base {
        "void" => (it.name, format!("type(c_ptr), value :: {}", it.name)),
        _ => (it.name, format!("{} :: {}", type_of(it, Method::F08), it.name)),
    };
    body(&function.name, None, &function.parameters.iter().map(declare).collect::<Vec<_>>(), "")
}

fn declarations(binding: Binding) -> Vec<(&'static str, String)> {
    let is_f08 = binding.method == Method::F08;
    let declare = |(parameter, kind): (&Parameter, Kind)| {
        let Parameter { name, base, constant, stars, brackets, .. } = *parameter;
        let shape = match (kind, brackets, is_f08) {
            (Kind::Status, "", false) => "(MPI_STATUS_SIZE)",
            (Kind::Status, _, false) => "(MPI_STATUS_SIZE, *)",
            (Kind::Command, ..) if stars == 2 => "(count, *)",
            (_, "[][3]", _) => "(3, *)",
            (_, "[]", _) | (Kind::Weights, ..) => "(*)",
            _ => "",
        };
        let intent = match kind {
            _ if constant || (stars == 0 && brackets != "[]") => ", intent(in)",
            Kind::UpdatedHandle if binding.ends_in(&["_Cancel"]) => ", intent(in)",
            // No argument is `intent(out)`, which would let the compiler discard its value before the call.
            Kind::Plain | Kind::NewHandle | Kind::UpdatedHandle if is_f08 && base != "void" => {
                ", intent(inout)"
            }
            _ => "",
        };
        // `target` tells the compiler that a later call may use the buffer, which `asynchronous` alone does not.
        let outlives_the_call = ["Request", "Win"].iter().any(|it| binding.typed(it).is_some())
            || binding.ends_in(&[
                "_begin",
                "_end",
                "_attach",
                "_attach_buffer",
                "_address",
                "_mem",
            ]);
        let line = match kind {
            Kind::Absent => return None,
            Kind::Procedure if is_f08 => format!("procedure(MPI_{base}) :: {name}"),
            Kind::Procedure => format!("external :: {name}"),
            Kind::Detached if is_f08 => format!("type(c_ptr), intent(out) :: {name}"),
            Kind::Buffer(_) if is_f08 => {
                let attributes = if outlives_the_call { ", asynchronous, target" } else { "" };
                format!("type(*){intent}{attributes} :: {name}(..)")
            }
            Kind::Buffer(_) | Kind::Detached => {
                format!(
                    "type(*), target :: {name}(*)\n      !GCC$ attributes no_arg_check :: {name}"
                )
            }
            _ => format!("{}{intent} :: {name}{shape}", type_of(parameter, binding.method)),
        };
        Some((name, line))
    };
    let ierror =
        if is_f08 { "integer, optional, intent(out) :: ierror" } else { "integer :: ierror" };
    let ierror = binding.has_ierror().then(|| ("ierror", ierror.into()));
    binding.arguments().filter_map(declare).chain(ierror).collect()
}

fn type_of(parameter: &Parameter, method: Method) -> String {
    if is_logical(parameter) { "logical".into() } else { scalar(parameter.base, method) }
}

fn scalar(base: &str, method: Method) -> String {
    match (base, method) {
        ("Address", Method::F08) => "type(c_ptr)",
        ("Address" | "Aint" | "Count" | "Offset", _) => "integer(8)",
        ("double", _) => "real(8)",
        ("char", _) => "character(len=*)",
        ("int", _) | (_, Method::Classic) => "integer",
        (_, Method::F08) => return format!("type(MPI_{base})"),
    }
    .into()
}
