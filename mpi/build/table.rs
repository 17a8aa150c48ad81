//! Reads the tables in `abi/`, whose opening comments give the notation.

/// The ABI's handle types, other than those of the tool interface.
pub const HANDLES: [&str; 11] = [
    "Comm",
    "Datatype",
    "Errhandler",
    "File",
    "Group",
    "Info",
    "Message",
    "Op",
    "Request",
    "Session",
    "Win",
];

/// The chapter whose functions MPI has, but its ABI lacks.
pub const CONVERSIONS: &str = "Conversions between C and Fortran";

/// Whose types and constants a library has. The functions are the same, but for those that MPICH adds.
#[derive(Clone, Copy, PartialEq)]
pub enum Abi {
    Standard,
    Mpich,
}

pub struct Table {
    pub abi: Abi,
    pub constants: Vec<Section<Constant>>,
    pub callbacks: Vec<Function>,
    pub chapters: Vec<Section<Function>>,
    pub fortran_callbacks: Vec<Function>,
    pub fortran_variants: Vec<Function>,
}

/// The lines under one `[title]`.
pub struct Section<T> {
    pub title: &'static str,
    pub items: Vec<T>,
}

pub struct Constant {
    pub name: &'static str,
    pub value: &'static str,
}

pub struct Function {
    /// With its `MPI_` or `MPIX_` prefix.
    pub name: String,
    pub parameters: Vec<Parameter>,
    pub variadic: bool,
    /// The type of the value returned, unless that is an error code.
    pub returns: Option<&'static str>,
    pub implementation: Option<&'static str>,
    pub form: Option<&'static Form>,
}

/// One of the three calls of a collective.
pub struct Form {
    /// Its type in `collective`, which holds the parameters that it adds.
    pub name: &'static str,
    pub added: &'static [&'static str],
    spell: fn(&str) -> String,
}

static FORMS: [Form; 3] = [
    Form { name: "Blocking", added: &[], spell: str::to_owned },
    Form {
        name: "Nonblocking",
        added: &["Request *request"],
        spell: |it| format!("I{}", it.to_lowercase()),
    },
    Form {
        name: "Persistent",
        added: &["Info info", "Request *request"],
        spell: |it| format!("{it}_init"),
    },
];

pub struct Parameter {
    pub name: &'static str,
    pub constant: bool,
    pub base: &'static str,
    pub stars: usize,
    /// `[]`, `[][3]` or nothing.
    pub brackets: &'static str,
    pub nullable: bool,
}

impl Table {
    pub fn read(abi: Abi) -> Self {
        let mut fortran = sections(include_str!("../abi/fortran.txt"), functions).into_iter();
        let mut next = || fortran.next().expect("callbacks, then functions").items;
        let mut table = Self {
            abi,
            constants: sections(include_str!("../abi/constants.txt"), constants),
            callbacks: lines(include_str!("../abi/callbacks.txt")).flat_map(functions).collect(),
            chapters: sections(include_str!("../abi/functions.txt"), functions),
            fortran_callbacks: next(),
            fortran_variants: next(),
        };
        if abi == Abi::Mpich {
            table.constants = sections(include_str!("../abi/mpich/constants.txt"), constants);
            table.chapters.extend(sections(include_str!("../abi/mpich/functions.txt"), functions));
            let variants = lines(include_str!("../abi/mpich/fortran.txt")).flat_map(functions);
            table.fortran_variants.extend(variants);
        }
        table
    }
}

impl Constant {
    pub fn full_name(&self) -> String {
        full_name(self.name)
    }
}

impl Function {
    /// The symbol of a function of `fortran.txt`.
    pub fn fortran_entry(&self) -> String {
        self.name.replace("MPI_", "farside_fortran_").to_lowercase()
    }

    /// Nothing, and the `P` of its twin if it has one.
    pub fn prefixes(&self) -> &'static [&'static str] {
        let has_twin = self.name.starts_with("MPI_") || self.name.starts_with("MPIX_");
        if has_twin { &["", "P"] } else { &[""] }
    }
}

pub fn full_name(name: &str) -> String {
    match name {
        _ if name.starts_with("X_") => format!("MPI{name}"),
        _ if name.starts_with("MPI") || name.starts_with("QMPI") => name.into(),
        _ => format!("MPI_{name}"),
    }
}

fn lines(text: &'static str) -> impl Iterator<Item = &'static str> {
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn sections<T>(text: &'static str, parse: fn(&'static str) -> Vec<T>) -> Vec<Section<T>> {
    let mut sections = Vec::new();
    for line in lines(text) {
        match line.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            Some(title) => sections.push(Section { title, items: Vec::new() }),
            None => sections.last_mut().expect("a [title] first").items.extend(parse(line)),
        }
    }
    sections
}

fn constants(line: &'static str) -> Vec<Constant> {
    line.split_whitespace()
        .map(|word| word.split_once('=').expect("NAME=value"))
        .map(|(name, value)| Constant { name, value })
        .collect()
}

/// The functions of a line.
fn functions(line: &'static str) -> Vec<Function> {
    let (line, implementation) = split_off(line, " = ");
    let (line, returns) = split_off(line, " -> ");
    let (name, list) = line.trim_end_matches(')').split_once('(').expect("Name(parameters)");
    let (list, ellipsis) = split_off(list, ", ...");
    let (name, large_form) = split_off(name, "[_c]");
    let (name, forms) = match name.strip_prefix("[I]").and_then(|it| it.strip_suffix("[_init]")) {
        Some(name) => (name, FORMS.iter().map(Some).collect()),
        None => (name, vec![None]),
    };
    let function = |form: Option<&'static Form>, large: bool| {
        let (name, added): (String, _) =
            form.map_or((name.into(), &[][..]), |it| ((it.spell)(name), it.added));
        let list = list.split_terminator(", ").chain(added.iter().copied());
        Function {
            name: full_name(&name) + if large { "_c" } else { "" },
            parameters: list.map(|text| parameter(text, large)).collect(),
            variadic: ellipsis.is_some(),
            returns,
            implementation,
            form,
        }
    };
    let sizes = || [false].into_iter().chain(large_form.map(|_| true));
    forms.into_iter().flat_map(|form| sizes().map(move |large| function(form, large))).collect()
}

fn parameter(text: &'static str, large: bool) -> Parameter {
    let (text, question_mark) = split_off(text, "?");
    let (base, declarator) = text.trim_start_matches("const ").split_once(' ').expect("type name");
    let (plain_base, large_base) = split_off(base, "|");
    let (name, brackets) = declarator.split_at(declarator.find('[').unwrap_or(declarator.len()));
    Parameter {
        name: name.trim_start_matches('*'),
        constant: text.starts_with("const "),
        base: large_base.filter(|_| large).unwrap_or(plain_base),
        stars: name.matches('*').count(),
        brackets,
        nullable: question_mark.is_some(),
    }
}

fn split_off(text: &'static str, mark: &str) -> (&'static str, Option<&'static str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}
