//! Text tables.

/// Lines up `rows` under `header`. A column of numbers is set to the right.
pub fn render<const N: usize>(header: [&str; N], rows: &[[String; N]]) -> String {
    let column = |index: usize| rows.iter().map(move |row| &row[index]);
    let widths: [usize; N] = std::array::from_fn(|index| {
        let cells = column(index).map(|cell| cell.chars().count());
        cells.fold(header[index].len(), usize::max)
    });
    let numeric: [bool; N] = std::array::from_fn(|index| {
        column(index).all(|cell| cell.is_empty() || cell.parse::<f64>().is_ok())
    });
    let mut text = String::new();
    for row in std::iter::once(&header.map(String::from)).chain(rows) {
        let cells = (0..N).map(|index| match (&row[index], widths[index]) {
            (cell, width) if numeric[index] => format!("{cell:>width$}"),
            (cell, width) => format!("{cell:width$}"),
        });
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text.push('\n');
    }
    text
}

/// Spells ascending numbers as `0-3,8`.
pub fn ranges(numbers: &[usize]) -> String {
    let spell = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = numbers.chunk_by(|a, b| a + 1 == *b).map(spell).collect();
    runs.join(",")
}
