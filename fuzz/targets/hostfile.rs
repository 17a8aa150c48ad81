//! A host file is refused with its line, or gives hosts that are safe to hand to ssh and read back.

#![no_main]

#[path = "../../src/bin/farside/run/hostfile.rs"]
mod hostfile;

libfuzzer_sys::fuzz_target!(|file: &[u8]| match hostfile::parse_file(file) {
    Err(why) => assert!(why.starts_with("line ") || why == "it names no host", "{why}"),
    Ok(entries) => {
        assert!((1..=hostfile::MAX_NAMES).contains(&entries.len()));
        let sample = &entries[..entries.len().min(100)];
        assert!(sample.iter().all(|entry| entry.slots > 0 && !entry.name.starts_with('-')));
        let list: Vec<_> = sample.iter().map(hostfile::Entry::to_string).collect();
        assert_eq!(hostfile::parse_list(&list.join(",")).as_deref(), Ok(sample));
    }
});
