//! Host files and host lists. Whatever is not understood is an error, never a guess.
//!
//! An entry is a host, its slots as `:N` or ` N`, and settings such as `slots=N`. A name may hold
//! ranges, as in `rack[1-2]n[01-16,20]`, or be an IPv6 address.

use std::fmt;
use std::net::Ipv6Addr;

/// The most hosts of a job.
pub const MAX_HOSTS: usize = 100_000;

/// The most names in a file or list. PBS and LSF write one for each rank.
pub const MAX_NAMES: usize = 1 << 20;

/// The longest name, as in DNS.
const MAX_NAME: usize = 253;

/// A host and the number of ranks that it has room for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub slots: u32,
    /// The most that it takes when there are more ranks than slots.
    pub max_slots: Option<u32>,
}

/// As a list spells it.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.slots)?;
        self.max_slots.map_or(Ok(()), |most| write!(f, " max_slots={most}"))
    }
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
    let shown = || entry.escape_debug().take(80).collect::<String>();
    parse(entry, entries).map_err(|why| format!("{why} in `{}`", shown()))
}

fn parse(entry: &str, entries: &mut Vec<Entry>) -> Result<(), String> {
    const FORMS: &str = "expected HOST, HOST:SLOTS, HOST SLOTS or HOST slots=SLOTS";
    let spaced = entry.replace('=', " = ");
    let mut words = spaced.split_whitespace().peekable();
    let host = words.next().ok_or(FORMS)?;
    let (mut user, host) = host.rsplit_once('@').map_or((None, host), |(a, b)| (Some(a), b));
    let (pattern, mut slots) = match host.rsplit_once(':') {
        Some((pattern, slots)) if address(host).is_none() => (pattern, Some(slots)),
        _ => (host, None),
    };
    if slots.is_none() {
        slots = words.next_if(|word| word.starts_with(':')).map(|word| &word[1..]);
    }
    if slots.is_none_or(str::is_empty)
        && let Some(count) = words.next_if(|word| word.starts_with(char::is_numeric))
    {
        slots = Some(count);
        // Grid Engine adds a queue and a range of processors.
        if words.next_if(|queue| queue.contains('@') || queue.ends_with(".q")).is_some() {
            words.next();
        }
    }
    let (mut max_slots, mut interface) = (None, None);
    while let Some(key) = words.next() {
        let value = words.next_if_eq(&"=").and_then(|_| words.next()).ok_or(FORMS)?;
        let setting = match &*key.to_ascii_lowercase().replace('-', "_") {
            "slots" | "cpu" | "cpus" | "ncpus" | "count" | "np" => &mut slots,
            "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" => &mut max_slots,
            "user" | "username" | "user_name" => &mut user,
            // Farside finds the interfaces between hosts by itself.
            "ifhn" => &mut interface,
            _ => return Err(format!("`{:.40}=` is not supported", key.escape_debug().to_string())),
        };
        if setting.replace(value).is_some() {
            return Err(format!("`{key}` is given twice"));
        }
    }
    let count = |text: &str| {
        number(text).filter(|&count| count > 0).ok_or("the slots must be a whole number above 0")
    };
    let max_slots = max_slots.map(count).transpose()?;
    let slots = slots.map(count).transpose()?.or(max_slots).unwrap_or(1);
    if max_slots.is_some_and(|most| most < slots) {
        return Err("max_slots is less than the slots".into());
    }

    let address = address(pattern);
    let is_login = |user: &str| user.len() <= MAX_NAME && user.split('@').all(is_name);
    for name in expand(address.unwrap_or(pattern))? {
        if !(address.is_some() || is_name(&name)) || !user.is_none_or(is_login) {
            return Err("expected a host name of letters, digits, `.`, `_` and `-`".into());
        }
        if entries.len() == MAX_NAMES {
            return Err(format!("more than {MAX_NAMES} names"));
        }
        let name = user.map(|user| format!("{user}@{name}")).unwrap_or(name);
        entries.push(Entry { name, slots, max_slots });
    }
    Ok(())
}

/// A leading dash would be an option to ssh.
fn is_name(text: &str) -> bool {
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    text.len() <= MAX_NAME
        && text.bytes().next().is_some_and(in_word)
        && text.bytes().all(|byte| in_word(byte) || b".-".contains(&byte))
}

/// `text` without its brackets, if it is an IPv6 address. It may end in `%INTERFACE`.
fn address(text: &str) -> Option<&str> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let (address, zone) = bare.split_once('%').unwrap_or((bare, "none"));
    (address.parse::<Ipv6Addr>().is_ok() && is_name(zone)).then_some(bare)
}

/// Every name that `pattern` stands for.
fn expand(pattern: &str) -> Result<Vec<String>, &'static str> {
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
            if numbers.len() + (last - first) as usize >= MAX_HOSTS / names.len() {
                return Err("more than 100000 hosts");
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
        entries.unwrap().iter().map(Entry::to_string).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn files_are_read_as_people_write_them() {
        let file = b"\xef\xbb\xbfa\r\n# caf\xe9\r\n\r\n\tb:4 # big\nc\tslots=2\rme@n[08-10]:2\na";
        assert_eq!(shown(parse_file(file)), "a 1, b 4, c 2, me@n08 2, me@n09 2, me@n10 2, a 1");
    }

    #[test]
    fn the_lines_of_other_launchers_and_of_batch_systems_are_read() {
        for (line, expected) in [
            ("a slots=2 max_slots=4", "a 2 max_slots=4"),
            ("a Max-Slots =4", "a 4 max_slots=4"),
            ("a slots = 2", "a 2"),
            ("a cpu= 2 user=me@realm", "me@realm@a 2"),
            ("a:2 ifhn=10.0.0.1", "a 2"),
            ("a\u{a0}2", "a 2"),
            ("a: 2", "a 2"),
            ("a : 2", "a 2"),
            ("a.org 8 all.q@a.org UNDEFINED", "a.org 8"),
            ("a 2 long.q 0,0:0,1", "a 2"),
            ("fd00::1", "fd00::1 1"),
            ("fd00::1:4", "fd00::1:4 1"),
            ("fd00::1 slots=4", "fd00::1 4"),
            ("fd00:0:0:0:0:0:0:1:4", "fd00:0:0:0:0:0:0:1 4"),
            ("me@[fd00::1]:4", "me@fd00::1 4"),
            ("[::ffff:10.0.0.1]", "::ffff:10.0.0.1 1"),
            ("fe80::1%ib0:4", "fe80::1%ib0 4"),
        ] {
            assert_eq!(shown(parse_file(line.as_bytes())), expected);
        }
    }

    #[test]
    fn commas_in_brackets_do_not_end_an_entry() {
        let list = "r[1-2]n[9-10,7].ib, b:3";
        let names = "r1n9.ib 1, r1n10.ib 1, r1n7.ib 1, r2n9.ib 1, r2n10.ib 1, r2n7.ib 1, b 3";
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
            "a 2 b 2",
            "a 2 3",
            "a slots=",
            "a slots=3 max_slots=2",
            "a port=22",
            "a user=-v",
            "me@-v",
            "[fd00::1",
            "fe80::1%$(id)",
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
                    select(&[":", " ", " slots=", "\t cpu = "][..]),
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
                expected.extend((first..=last).map(|n| Entry { name: format!("n{n:02}"), slots, max_slots: None }));
            }
            prop_assert_eq!(parse_file(file.as_bytes()).unwrap(), expected);
        }

        #[test]
        fn noise_is_refused_or_reads_back(noise in vec(select(&b"n01[]-,:@%# \n\xff"[..]), 0..10)) {
            if let Ok(entries) = parse_file(&noise) {
                let list = shown(Ok(entries.clone()));
                prop_assert_eq!(parse_list(&list).unwrap(), entries);
            }
        }
    }
}
