//! A PMI line is refused, or its fields can be read as everything that a field may hold.

#![no_main]

use farside_fabric::bootstrap::pmi::{Message, from_hex, mapping, to_hex};

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let Ok(message) = Message::parse(line) else { return };
    assert_eq!(message.find("cmd"), Some(message.command()));
    assert_eq!(message.get::<i32>("rc").ok(), message.find("rc").and_then(|rc| rc.parse().ok()));
    let Some(value) = message.find("value") else { return };
    if let Ok(bytes) = from_hex(value) {
        assert_eq!(to_hex(&bytes), value.to_ascii_lowercase());
    }
    if let Some(hosts) = mapping::hosts(value, 100) {
        assert_eq!(hosts.len(), 100);
    }
});
