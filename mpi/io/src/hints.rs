//! The hints that tune collective access. One with a value that cannot be read is ignored.

use farside::raw::Hints;

/// The bounds of a window. The upper one keeps a mistyped hint from taking all memory.
const WINDOWS: (usize, usize) = (64, 256 << 20);

/// How small pieces are gathered. All ranks have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gathering {
    /// The bytes of the file that an aggregator reads or writes at a time.
    pub window: usize,
    /// The most ranks that do so.
    pub aggregators: usize,
    pub enabled: bool,
}

impl Gathering {
    /// Itself, with what `hints` say for a file of so many `ranks`.
    pub fn with(self, hints: &Hints, ranks: u32) -> Self {
        let number = |key| hints.get(key)?.parse::<usize>().ok().filter(|&number| number > 0);
        let enabled = hints.get("collective_buffering").and_then(|value| value.parse().ok());
        Self {
            window: number("cb_buffer_size").unwrap_or(self.window).clamp(WINDOWS.0, WINDOWS.1),
            aggregators: number("cb_nodes").unwrap_or(self.aggregators).min(ranks as usize),
            enabled: enabled.unwrap_or(self.enabled),
        }
    }

    /// A number that only equal settings share.
    pub fn number(self) -> usize {
        self.aggregators << 32 | self.window << 1 | usize::from(self.enabled)
    }

    pub fn hints(self) -> Hints {
        Hints::from([
            ("cb_buffer_size".into(), self.window.to_string()),
            ("cb_nodes".into(), self.aggregators.to_string()),
            ("collective_buffering".into(), self.enabled.to_string()),
        ])
    }
}

/// The permissions of a new file, before the umask.
pub fn permissions(hints: &Hints) -> u32 {
    let given = hints.get("file_perm").and_then(|octal| u32::from_str_radix(octal, 8).ok());
    given.filter(|&bits| bits <= 0o777).unwrap_or(0o666)
}
