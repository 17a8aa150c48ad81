//! What the kernel says about this process's mappings.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

pub struct Mapping {
    pub bytes: Range<usize>,
    pub is_writable: bool,
    /// Whether it is private, and of no file.
    pub is_anonymous: bool,
}

/// The mappings that `bytes` lie in, if every one of them is mapped.
pub fn around(bytes: Range<usize>) -> Option<Vec<Mapping>> {
    let lines = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
    let mut all = lines.map_while(|line| parse(&String::from_utf8_lossy(&line.ok()?)));
    let (mut found, mut next) = (Vec::new(), bytes.start);
    while next < bytes.end {
        let mapping = all.find(|it| it.bytes.end > next).filter(|it| it.bytes.start <= next)?;
        next = mapping.bytes.end;
        found.push(mapping);
    }
    Some(found)
}

/// A line has addresses, permissions, an offset, a device, an inode and perhaps a name.
fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (permissions, inode) = (fields.next()?, fields.nth(2)?);
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some(Mapping {
        bytes: address(start)?..address(end)?,
        is_writable: permissions.starts_with("rw"),
        is_anonymous: permissions.ends_with('p') && inode == "0",
    })
}
