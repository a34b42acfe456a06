#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(kiln_server::parse_markdown(&[text.into()]).is_some());
});
