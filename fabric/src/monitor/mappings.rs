//! What the kernel says about this process's mappings.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// Adjacent mappings, and what holds for all of them.
pub struct Mappings {
    pub bytes: Range<usize>,
    pub is_writable: bool,
    /// Whether they are private, and of no file.
    pub is_anonymous: bool,
}

/// The mappings that `bytes` lie in, if every one of them is mapped.
pub fn around(bytes: Range<usize>) -> Option<Mappings> {
    let lines = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
    let mut all = lines.map_while(|line| parse(&String::from_utf8_lossy(&line.ok()?)));
    let mut found = all.find(|it| it.bytes.end > bytes.start)?;
    while found.bytes.end < bytes.end {
        let next = all.next().filter(|next| next.bytes.start == found.bytes.end)?;
        found.bytes.end = next.bytes.end;
        found.is_writable &= next.is_writable;
        found.is_anonymous &= next.is_anonymous;
    }
    (found.bytes.start <= bytes.start).then_some(found)
}

/// A line has addresses, permissions, an offset, a device, an inode and perhaps a name.
fn parse(line: &str) -> Option<Mappings> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (permissions, inode) = (fields.next()?, fields.nth(2)?);
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some(Mappings {
        bytes: address(start)?..address(end)?,
        is_writable: permissions.starts_with("rw"),
        is_anonymous: permissions.ends_with('p') && inode == "0",
    })
}
