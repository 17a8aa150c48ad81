//! Host files and host lists. Whatever is not understood is an error, never a guess.
//!
//! An entry is `NAME`, `NAME:SLOTS` or `NAME slots=SLOTS`. A name may hold ranges, as in
//! `rack[1-2]n[01-16,20]`.

/// The most hosts that a file or list may name.
pub const MAX_HOSTS: usize = 100_000;

/// The longest name, as in DNS.
const MAX_NAME: usize = 253;

/// A host and the number of ranks that it has room for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub slots: u32,
}

/// Parses a file with one entry a line. An error gives the line.
pub fn parse_file(bytes: &[u8]) -> Result<Vec<Entry>, String> {
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    let mut entries = Vec::new();
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        let line = line.trim_start_matches('\u{feff}');
        let entry = line.split('#').next().unwrap_or_default().trim();
        if !entry.is_empty() {
            add(entry, &mut entries).map_err(|why| format!("line {number}: {why}"))?;
        }
    }
    if entries.is_empty() {
        return Err("it names no host".into());
    }
    Ok(entries)
}

/// Parses entries that commas separate.
pub fn parse_list(text: &str) -> Result<Vec<Entry>, String> {
    let mut in_brackets = false;
    let separates = |c: char| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    };
    let mut entries = Vec::new();
    for entry in text.split(separates) {
        add(entry.trim(), &mut entries)?;
    }
    Ok(entries)
}

fn add(entry: &str, entries: &mut Vec<Entry>) -> Result<(), String> {
    let bad = |why: &str| format!("{why} in `{:.80}`", entry.escape_debug().to_string());
    let (pattern, slots) = match entry.split_whitespace().collect::<Vec<_>>()[..] {
        [word] => word.split_once(':').unwrap_or((word, "1")),
        [name, slots] if slots.starts_with("slots=") => (name, &slots["slots=".len()..]),
        _ => return Err(bad("expected HOST, HOST:SLOTS or HOST slots=SLOTS")),
    };
    let slots = number(slots).filter(|&slots| slots > 0);
    let slots = slots.ok_or_else(|| bad("the slots must be a whole number above 0"))?;
    for name in expand(pattern, MAX_HOSTS - entries.len()).map_err(bad)? {
        // A leading dash would be an option to ssh.
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
        if !starts_well || !name.chars().all(allowed) || name.len() > MAX_NAME {
            return Err(bad("expected a host name of letters, digits, `.`, `_` and `-`"));
        }
        entries.push(Entry { name, slots });
    }
    Ok(())
}

/// Every name that `pattern` stands for, if they are at most `room`.
fn expand(pattern: &str, room: usize) -> Result<Vec<String>, &'static str> {
    const TOO_MANY: &str = "more than 100000 hosts";
    if room == 0 {
        return Err(TOO_MANY);
    }
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((prefix, opened)) = rest.split_once('[') {
        let (ranges, after) = opened.split_once(']').ok_or("`[` without `]`")?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let width = first.len();
            let bounds = number(first).zip(number(last)).filter(|(a, b)| a <= b);
            let (first, last) = bounds.ok_or("expected a rising range such as [01-16]")?;
            if numbers.len() + (last - first) as usize >= room / names.len() {
                return Err(TOO_MANY);
            }
            if names[0].len() + prefix.len() + width > MAX_NAME {
                return Err("a name is too long");
            }
            numbers.extend((first..=last).map(|n| format!("{prefix}{n:0width$}")));
        }
        let longer = |name| numbers.iter().map(move |number| format!("{name}{number}"));
        names = names.iter().flat_map(longer).collect();
        rest = after;
    }
    if rest.len() > MAX_NAME {
        return Err("a name is too long");
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn shown(entries: Result<Vec<Entry>, String>) -> String {
        let show = |entry: &Entry| format!("{}:{}", entry.name, entry.slots);
        entries.unwrap().iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn files_are_read_as_people_write_them() {
        let file = b"\xef\xbb\xbfa\r\n# caf\xe9\r\n\r\n\tb:4 # big\nc\tslots=2\rme@n[08-10]:2\na";
        assert_eq!(shown(parse_file(file)), "a:1 b:4 c:2 me@n08:2 me@n09:2 me@n10:2 a:1");
    }

    #[test]
    fn commas_in_brackets_do_not_end_an_entry() {
        let list = "r[1-2]n[9-10,7].ib, b:3";
        let names = "r1n9.ib:1 r1n10.ib:1 r1n7.ib:1 r2n9.ib:1 r2n10.ib:1 r2n7.ib:1 b:3";
        assert_eq!(shown(parse_list(list)), names);
    }

    #[test]
    fn anything_else_is_an_error_that_gives_the_line() {
        for line in [
            "a b",
            "a,b",
            "a:0",
            "a:-1",
            "a:",
            ":2",
            "a:2:3",
            "a:4294967296",
            "a slots=x",
            "a:2 slots=2",
            "a slots=2 cpus=3",
            "n[3-1]",
            "n[1-",
            "n1]",
            "n[]",
            "n[a-c]",
            "-v",
            "n[0-4294967295]",
            "n[1-999]m[1-999]",
            "a;b",
            "h\0o\0",
        ] {
            let error = parse_file(format!("ok\r\n\r\n{line}\n").as_bytes()).unwrap_err();
            assert!(error.starts_with("line 3: "), "{line}: {error}");
        }
        assert_eq!(parse_file(b"# none\n").unwrap_err(), "it names no host");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn spelling_does_not_change_the_hosts(
            lines in vec(
                (
                    0..120u32,
                    0..4u32,
                    1..300u32,
                    select(&["", " ", "\t", "# a:1\n", "\r\n"][..]),
                    select(&[":", " slots=", "\t slots="][..]),
                    select(&["\n", "\r\n", " \n", "#x\r\n", "\t# b slots=2\n"][..]),
                ),
                1..8,
            ),
        ) {
            let (mut file, mut expected) = (String::new(), Vec::new());
            for (first, more, slots, before, between, after) in lines {
                let last = first + more;
                file += &match more {
                    0 => format!("{before}n{first:02}{between}{slots}{after}"),
                    _ => format!("{before}n[{first:02}-{last:02}]{between}{slots}{after}"),
                };
                expected.extend((first..=last).map(|n| Entry { name: format!("n{n:02}"), slots }));
            }
            prop_assert_eq!(parse_file(file.as_bytes()).unwrap(), expected);
        }

        #[test]
        fn noise_is_refused_or_reads_back(noise in vec(select(&b"n01[]-,:# \n\xff"[..]), 0..10)) {
            if let Ok(entries) = parse_file(&noise) {
                let list = shown(Ok(entries.clone())).replace(' ', ",");
                prop_assert_eq!(parse_list(&list).unwrap(), entries);
            }
        }
    }
}
