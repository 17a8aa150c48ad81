//! A shape in one line, such as `128 x (8 bytes) every 1040`. Long lists are cut short.

use std::fmt;

use super::{Shape, View};

/// Children shown of any one list.
const EACH_LIST: usize = 6;
/// Children shown of all lists together.
const ALL_LISTS: usize = 24;

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut room = ALL_LISTS;
        show(self, &mut room, f)
    }
}

fn show(shape: &Shape, room: &mut usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let view = shape.view();
    match view {
        View::Block(1) => return f.write_str("1 byte"),
        View::Block(len) => return write!(f, "{len} bytes"),
        View::Repeat { inner, .. } | View::Indexed { inner, .. } => {
            write!(f, "{} x (", view.children())?;
            show(inner, room, f)?;
            if let View::Repeat { stride, .. } = view {
                return write!(f, ") every {stride}");
            }
            f.write_str(") at ")?;
        }
        View::List(_) => {}
    }
    f.write_str("[")?;
    for index in 0..view.children() {
        if index > 0 {
            f.write_str(", ")?;
        }
        if index == EACH_LIST || *room == 0 {
            write!(f, "... {} more", view.children() - index)?;
            break;
        }
        *room -= 1;
        let (offset, _, child) = view.child(index);
        if let View::List(_) = view {
            show(child, room, f)?;
            f.write_str(" at ")?;
        }
        write!(f, "{offset}")?;
    }
    f.write_str("]")
}
