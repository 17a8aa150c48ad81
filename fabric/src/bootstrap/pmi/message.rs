//! One line of PMI-1: `cmd=NAME key=value key=value`. The parser trusts nothing.

use std::str::FromStr;

use crate::{Error, Result};

/// The longest line that either side accepts, in bytes.
pub const MAX_LINE: usize = 64 << 10;

/// A request or an answer.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    line: &'a str,
    command: &'a str,
}

impl<'a> Message<'a> {
    /// Parses one line, with or without its newline.
    pub fn parse(line: &'a [u8]) -> Result<Self> {
        let malformed = || {
            let start = line[..line.len().min(80)].escape_ascii();
            Error::Bootstrap(format!("`{start}` is not a PMI message"))
        };
        let text = str::from_utf8(line).map_err(|_| malformed())?.trim_ascii();
        match fields(text).next() {
            Some(("cmd", command)) if !command.is_empty() && line.len() <= MAX_LINE => {
                Ok(Self { line: text, command })
            }
            _ => Err(malformed()),
        }
    }

    /// The value of `cmd`.
    pub fn command(&self) -> &'a str {
        self.command
    }

    /// The value of a field that may be absent.
    pub fn find(&self, name: &str) -> Option<&'a str> {
        fields(self.line).find_map(|(key, value)| (key == name).then_some(value))
    }

    /// The value of a field that must be there.
    pub fn get<T: FromStr>(&self, name: &str) -> Result<T> {
        let value = self.find(name).and_then(|value| value.parse().ok());
        value.ok_or_else(|| {
            Error::Bootstrap(format!("the PMI message `{:.80}` has no valid `{name}`", self.line))
        })
    }
}

/// Words without `=` are skipped: servers put spaces into their error texts.
fn fields(line: &str) -> impl Iterator<Item = (&str, &str)> {
    line.split_ascii_whitespace().filter_map(|word| word.split_once('='))
}

/// Spells bytes so that they can be the value of a field.
pub fn to_hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(digit).collect()
}

/// The inverse of [`to_hex`].
pub fn from_hex(text: &str) -> Result<Vec<u8>> {
    let nibble = |digit: &u8| char::from(*digit).to_digit(16);
    let byte = |pair: &[u8]| Some((nibble(&pair[0])? << 4 | nibble(pair.get(1)?)?) as u8);
    let bytes: Option<_> = text.as_bytes().chunks(2).map(byte).collect();
    bytes.ok_or_else(|| Error::Bootstrap(format!("the PMI value `{text:.80}` is not hex")))
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_line_must_open_with_a_command() {
        for line in ["", "\n", "cmd=", "rc=0 cmd=get", "cmd", "cmd=\u{0}\u{ff}"] {
            let latin1: Vec<u8> = line.chars().map(|c| c as u8).collect();
            assert!(Message::parse(&latin1).is_err(), "{line:?}");
        }
        assert!(
            Message::parse(format!("cmd=put value={}", "0".repeat(MAX_LINE)).as_bytes()).is_err()
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_field_is_found_again(
            written in btree_map(0..99u8, vec(b'!'..=b'~', 0..20), 0..6),
            gap in 1..3usize,
        ) {
            let mut line = String::from("cmd=put");
            for (key, value) in &written {
                line += &format!("{:gap$}k{key}={}", "", str::from_utf8(value).unwrap());
            }
            line.push('\n');
            let message = Message::parse(line.as_bytes()).unwrap();
            prop_assert_eq!(message.command(), "put");
            for key in 0..99 {
                let found = message.find(&format!("k{key}")).map(str::as_bytes);
                prop_assert_eq!(found, written.get(&key).map(Vec::as_slice));
            }
        }

        #[test]
        fn noise_is_refused_or_has_a_command(noise in vec(any::<u8>(), 0..12)) {
            let line = [b"cmd=", &noise[..]].concat();
            if let Ok(message) = Message::parse(&line) {
                prop_assert!(noise.starts_with(message.command().as_bytes()));
            }
        }

        #[test]
        fn hex_carries_any_bytes_and_no_odd_length(bytes in vec(any::<u8>(), 0..64)) {
            let text = to_hex(&bytes);
            prop_assert_eq!(from_hex(&text).unwrap(), bytes);
            prop_assert!(from_hex(&(text + "0")).is_err());
        }
    }
}
