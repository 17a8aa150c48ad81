//! Keeps a tree shallow, however deeply its constructors were nested.
//!
//! A struct that is grown field by field would be a chain of lists, one level for each field. So
//! no list may *dominate* its parent: be deep, and hold more than half of the parent's bytes. Such
//! a list is opened, and its children join the parent's. A parent that gets too long that way is
//! regrouped, so that the next step again copies only a few parts and shares the rest.

use super::{ListBuilder, Placed, Shape, View};

/// A list with fewer levels than this never dominates, so ordinary types stay as they were built.
pub(super) const DEEP: usize = 4;

/// The most parts that a list keeps side by side after opening a child.
const WIDE: usize = 32;

/// The list of two or more `parts`, the first of them at offset 0. `None` means overflow.
pub(super) fn balanced_list(parts: Vec<Placed>) -> Option<Shape> {
    let Some(dominant) = dominant(&parts) else { return Shape::list(parts) };
    let mut opened = ListBuilder::with_capacity(WIDE);
    for (index, Placed { offset, shape }) in parts.into_iter().enumerate() {
        match shape.view() {
            View::List(children) if index == dominant => {
                for child in children {
                    opened.push(offset.checked_add(child.offset)?, child.shape.clone())?;
                }
            }
            _ => opened.push(offset, shape)?,
        }
    }
    if opened.parts.len() <= WIDE {
        return Shape::list(opened.parts);
    }
    let mut groups = Vec::new();
    regroup(&opened.parts, &mut groups)?;
    Shape::list(groups)
}

/// The index of the part that would dominate a list of `parts`.
fn dominant(parts: &[Placed]) -> Option<usize> {
    let is_deep_list = |part: &Placed| {
        part.shape.summary().depth >= DEEP && matches!(part.shape.view(), View::List(_))
    };
    if !parts.iter().any(is_deep_list) {
        return None;
    }
    let half = size(parts) / 2;
    parts.iter().position(|part| part.shape.size > half && is_deep_list(part))
}

/// Appends the part that holds the middle byte of `parts`, and one group for each side of it. So
/// no group has more than half of the bytes. A side that a part would dominate is split again.
fn regroup(parts: &[Placed], groups: &mut Vec<Placed>) -> Option<()> {
    let (half, mut so_far) = (size(parts) / 2, 0_usize);
    let middle = parts.iter().position(|part| {
        so_far = so_far.saturating_add(part.shape.size);
        so_far > half
    })?;
    for side in [&parts[..middle], &parts[middle..=middle], &parts[middle + 1..]] {
        match side {
            [] => {}
            [only] => groups.push(only.clone()),
            _ if dominant(side).is_some() => regroup(side, groups)?,
            _ => groups.push(ListBuilder { parts: side.to_vec() }.finish()?),
        }
    }
    Some(())
}

/// It saturates, and [`Shape::list`] then refuses the parts.
fn size(parts: &[Placed]) -> usize {
    parts.iter().fold(0, |size, part| size.saturating_add(part.shape.size))
}
