//! Finds the memory that is copied so often that it should be a huge page. This does no I/O.

use std::ops::Range;

use farside_fabric::shm::huge::HUGE_PAGE;
use smallvec::SmallVec;

/// Pinning so many bytes in small pages costs about as much as making a huge one.
const HOT: usize = 64 << 20;
/// The huge pages that are watched at a time.
const WATCHED: usize = 256;
/// A copy does not count unless it has a byte in so many of its span.
const SPARSEST: usize = 64;

/// The bytes that have been copied in each huge page of one process.
#[derive(Debug, Default)]
pub struct Heat(Vec<Page>);

#[derive(Clone, Copy, Debug, Default)]
struct Page {
    address: usize,
    bytes: usize,
    /// The most of it that one copy has spanned, when the count began.
    width: usize,
    is_huge: bool,
}

impl Heat {
    /// Counts a copy of `len` bytes within `span`, and returns the addresses of the huge pages that it makes hot.
    ///
    /// A page is named again each time that its count doubles, since a try may fail, and memory may be replaced.
    /// A much wider copy starts the count anew, since a try fails while little of the page is in use.
    pub fn add(&mut self, span: Range<usize>, len: usize) -> SmallVec<[usize; 2]> {
        let Some(sparseness @ 1..=SPARSEST) = span.len().checked_div(len) else {
            return SmallVec::new();
        };
        let level = |bytes: usize| (bytes / HOT).checked_ilog2();
        let heat_up = |(address, bytes)| {
            let page = self.page(address);
            if bytes > page.width + page.width / 4 {
                (page.bytes, page.width) = (0, bytes);
            }
            let before = level(page.bytes);
            page.bytes += bytes / sparseness;
            (level(page.bytes) > before).then_some(address)
        };
        pages(span).filter_map(heat_up).collect()
    }

    /// Notes what has come of the page at `address`.
    pub fn set_huge(&mut self, address: usize, is_huge: bool) {
        self.page(address).is_huge = is_huge;
    }

    /// Whether over half of `span` is known to lie in huge pages.
    pub fn is_huge(&self, span: Range<usize>) -> bool {
        let is_huge = |&(address, _): &(usize, usize)| {
            self.0.get(slot(address)).is_some_and(|page| page.address == address && page.is_huge)
        };
        pages(span.clone()).filter(is_huge).map(|(_, bytes)| bytes).sum::<usize>() > span.len() / 2
    }

    /// It takes the place of any other in its slot.
    fn page(&mut self, address: usize) -> &mut Page {
        self.0.resize(WATCHED, Page::default());
        let page = &mut self.0[slot(address)];
        if page.address != address {
            *page = Page { address, ..Page::default() };
        }
        page
    }
}

fn slot(address: usize) -> usize {
    address / HUGE_PAGE % WATCHED
}

/// The address of each huge page that `span` touches, and its bytes there.
fn pages(Range { start, end }: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    let addresses = (start - start % HUGE_PAGE..end).step_by(HUGE_PAGE);
    addresses.map(move |address| (address, end.min(address + HUGE_PAGE) - start.max(address)))
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    const MIB: usize = 1 << 20;

    /// The copies, from 1, that make a page hot, with its address.
    fn hot(copies: impl Iterator<Item = (Range<usize>, usize)>) -> Vec<(usize, usize)> {
        let mut heat = Heat::default();
        let each = (1..).zip(copies).map(|(nth, (span, len))| (nth, heat.add(span, len)));
        each.flat_map(|(nth, pages)| pages.into_iter().map(move |page| (nth, page))).collect()
    }

    #[test]
    fn a_page_is_hot_after_64_mib_and_again_after_twice_as_many() {
        let copies = repeat_n((5 * MIB..6 * MIB, MIB), 300);
        assert_eq!(hot(copies), [64, 128, 256].map(|nth| (nth, 4 * MIB)));
    }

    #[test]
    fn a_page_is_soon_hot_again_when_more_of_it_is_used() {
        let narrow = repeat_n((2 * MIB..3 * MIB, MIB), 256);
        let nths = hot(narrow.chain(repeat_n((2 * MIB..4 * MIB, 2 * MIB), 40)));
        assert_eq!(nths, [64, 128, 256, 256 + 32].map(|nth| (nth, 2 * MIB)));
    }

    #[test]
    fn each_page_counts_its_own_share_of_a_copy() {
        assert_eq!(hot(repeat_n((3 * MIB..6 * MIB, 3 * MIB), 63)), [(32, 4 * MIB)]);
        assert_eq!(hot(repeat_n((2 * MIB..4 * MIB, MIB / 2), 200)), [(128, 2 * MIB)]);
    }

    #[test]
    fn memory_that_is_passed_over_once_or_hardly_touched_stays_cold() {
        assert_eq!(hot((0..100_000).map(|at| (at * MIB..(at + 1) * MIB, MIB))), []);
        assert_eq!(hot(repeat_n((0..1 << 40, MIB), 100_000)), []);
    }

    #[test]
    fn a_span_is_huge_while_most_of_it_is() {
        let mut heat = Heat::default();
        heat.set_huge(2 * MIB, true);
        assert!(heat.is_huge(MIB..4 * MIB) && !heat.is_huge(MIB..6 * MIB));
        heat.add(514 * MIB..515 * MIB, MIB);
        assert!(!heat.is_huge(MIB..4 * MIB) && !heat.is_huge(514 * MIB..515 * MIB));
    }
}
