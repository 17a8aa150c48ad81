//! Renders `docs/mpi-functions.md`, which a test keeps equal to this.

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
         This page is generated from `mpi/abi/functions.txt` by `UPDATE_DOCS=1 cargo test -p farside-mpi manual`.\n{}",
        standard().filter(|function| function.implementation.is_some()).count(),
        standard().count(),
        table.chapters.iter().map(chapter).collect::<String>(),
    )
}

fn chapter(Section { title, items }: &Section<Function>) -> String {
    let mut text = format!("\n## {title}\n");
    for (label, supported) in [("Supported", true), ("Unsupported", false)] {
        let names: Vec<_> = items
            .iter()
            .filter(|function| function.implementation.is_some() == supported)
            .map(|function| format!("`{}`", function.name))
            .collect();
        if !names.is_empty() {
            let rows: Vec<_> = names.chunks(4).map(|row| row.join(", ")).collect();
            text += &format!("\n**{label}:**\n{}\n", rows.join(",\n"));
        }
    }
    text
}
