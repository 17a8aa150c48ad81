//! Renders `docs/mpi-functions.md`, which a test keeps equal to this.

use crate::fortran::{Binding, Method, bindings};
use crate::table::{CONVERSIONS, Function, Section, Table};

pub fn render(table: &Table) -> String {
    let standard = || {
        table
            .chapters
            .iter()
            .filter(|chapter| chapter.title != CONVERSIONS)
            .flat_map(|chapter| &chapter.items)
            .filter(|f| f.name.starts_with("MPI_"))
    };
    format!(
        "# MPI functions\n\n\
         Farside supports {} of the {} functions of the MPI 5.0 standard ABI. The others are exported too, and\n\
         raise `MPI_ERR_UNSUPPORTED_OPERATION`. Every function has its `PMPI_` twin.\n\
         [MPI programs](mpi.md) says how to use them.\n\n\
         In [Fortran](fortran.md) the same functions are supported, unless their chapter says otherwise. Only `mpi_f08`\n\
         has the large-count (`_c`) forms.\n\n\
         This page is generated from `mpi/abi/functions.txt` by `UPDATE_DOCS=1 cargo test -p farside-mpi manual`.\n{}",
        standard().filter(|function| function.implementation.is_some()).count(),
        standard().count(),
        table.chapters.iter().map(|it| chapter(it, table)).collect::<String>(),
    )
}

fn chapter(Section { title, items }: &Section<Function>, table: &Table) -> String {
    let [classic, f08] = [Method::Classic, Method::F08].map(|method| bindings(table, method));
    let has = |bindings: &[Binding], it: &Function| bindings.iter().any(|b| b.name() == it.name);
    let names = |is_listed: &dyn Fn(&Function) -> bool| -> Vec<_> {
        items.iter().filter(|it| is_listed(it)).map(|it| format!("`{}`", it.name)).collect()
    };
    let lists = [
        ("Supported", names(&|it| it.implementation.is_some())),
        ("Unsupported", names(&|it| it.implementation.is_none())),
        ("Not in `mpi_f08`", names(&|it| has(&classic, it) && !has(&f08, it))),
    ];
    let mut text = format!("\n## {title}\n");
    if !items.iter().any(|it| has(&classic, it)) {
        text += "\nThese are C functions.\n";
    }
    for (label, names) in lists {
        if !names.is_empty() {
            let rows: Vec<_> = names.chunks(4).map(|row| row.join(", ")).collect();
            text += &format!("\n**{label}:**\n{}\n", rows.join(",\n"));
        }
    }
    text
}
