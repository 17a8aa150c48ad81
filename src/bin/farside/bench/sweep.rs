//! The sweep over block sizes, and the density threshold that it suggests.

use farside::raw::Hints;

use super::cells::{Cell, Group, MIB, Verb, sizes};
use super::report::{Measurement, Report};
use super::shape::{Shape, WORD};
use super::table::size;

/// How much slower than the best path the default may be, before a setting is worth having.
const TOLERATED_LOSS: f64 = 1.15;

/// The hints under which every type is dense, and under which only a single block is.
pub fn forcing_hints() -> [Hints; 2] {
    [1, isize::MAX]
        .map(|threshold| Hints::from([("farside_density_threshold".into(), threshold.to_string())]))
}

pub fn cells(quick: bool) -> Vec<Cell> {
    let mut blocks = sizes(WORD, MIB, quick);
    if blocks[0] != WORD {
        blocks.insert(0, WORD);
    }
    // One RDMA for each of a megabyte's words would take seconds.
    let most_blocks = if quick { 512 } else { 2048 };
    let strided =
        |&block: &usize| Shape::strided(block * (MIB / block).clamp(2, most_blocks), block);
    let sides = [
        ("both strided", [true, true]),
        ("origin strided", [true, false]),
        ("target strided", [false, true]),
    ];

    let mut cells = Vec::new();
    for verb in [Verb::Put, Verb::Get] {
        for (name, is_strided) in &sides[..if quick { 1 } else { 3 }] {
            for shape in blocks.iter().map(strided) {
                let shapes =
                    is_strided.map(|is| if is { shape } else { Shape::contiguous(shape.bytes()) });
                cells.push(Cell::shaped(Group::Sweep, verb, name, shapes));
            }
        }
        // The mean block of the first is long, and of the second short. Neither is like its blocks.
        for singles in [30, 2000] {
            let shape = Shape::Skewed { words_in_first: 2 * MIB / WORD, singles };
            cells.push(Cell::shaped(
                Group::Sweep,
                verb,
                &format!("2 MiB + {singles} x 8 B"),
                [shape; 2],
            ));
        }
    }
    cells
}

/// The threshold under which the product of the strided cells' times is least.
pub fn best_threshold(results: &[Measurement]) -> Option<usize> {
    let has_choice = |result: &&Measurement| {
        let [dense, sparse] =
            [&result.forced_dense, &result.forced_sparse].map(|t| t.as_ref().map(|t| &t.paths));
        dense != sparse
    };
    let points = results
        .iter()
        .filter(has_choice)
        .filter_map(|result| result.block_bytes.zip(result.forced()));
    cheapest(&points.collect::<Vec<_>>())
}

/// Each point is a block size, with its times as dense and as sparse.
fn cheapest(points: &[(usize, [f64; 2])]) -> Option<usize> {
    let cost = |threshold: usize| -> f64 {
        points.iter().map(|&(block, times)| times[usize::from(block < threshold)].ln()).sum()
    };
    let above_all = 2 * points.iter().map(|point| point.0).max()?;
    let candidates = points.iter().map(|point| point.0).chain([above_all]);
    candidates.min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
}

/// What to make of a sweep. Without one, nothing.
pub fn advice(report: &Report) -> String {
    let losses = report.results.iter().filter_map(|result| Some((result.loss()?, result)));
    let Some((loss, worst)) = losses.max_by(|a, b| a.0.total_cmp(&b.0)) else {
        return String::new();
    };
    let Some(threshold) = report.suggested_density_threshold else {
        return "\nThese windows have one path for every datatype, so no threshold applies.\n"
            .into();
    };
    let verdict = if loss <= TOLERATED_LOSS {
        "The default is within 15% of the best path everywhere, so no setting is needed.".into()
    } else {
        let blocks = worst.block_bytes.map(|block| format!(" in blocks of {}", size(block)));
        let cell = format!("`{}`{}", worst.name, blocks.unwrap_or_default());
        format!("At worst the default takes {loss:.2} times as long as the best path, for {cell}.")
    };
    format!(
        "\n{verdict}\nThe best single threshold here is FARSIDE_DENSITY_THRESHOLD={threshold}\n\
         Setting it turns off the batching of small operations.\n"
    )
}

#[cfg(test)]
mod tests {
    use super::cheapest;

    #[test]
    fn the_threshold_is_where_dense_starts_to_win_despite_one_noisy_point() {
        let points = [
            (8, [90.0, 1.0]),
            (16, [1.0, 1.1]),
            (32, [4.0, 1.0]),
            (64, [1.0, 2.0]),
            (128, [1.0, 3.0]),
        ];
        assert_eq!(cheapest(&points), Some(64));
        assert_eq!(cheapest(&points[..1]), Some(16));
        assert_eq!(cheapest(&points[3..]), Some(64));
        assert_eq!(cheapest(&[]), None);
    }
}
