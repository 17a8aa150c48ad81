//! Whatever a message holds, its target changes no byte outside its windows.

#![no_main]

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    farside::raw::fuzz_message(message);
});
