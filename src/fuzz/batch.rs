//! A line of a batch file.

use std::path::PathBuf;

use kiln_base::{Error, Result};
use kiln_server::BatchRequest;

use super::Reached;

pub fn run(_: u8, line: &[u8], reached: &mut Reached) -> Result<()> {
    match BatchRequest::parse(line) {
        Ok(request) => {
            assert!(request.body.is_object());
            *reached = Reached::Used;
            Ok(())
        }
        Err(failure) => {
            let result: serde_json::Value = serde_json::from_str(&failure.to_line(1)).unwrap();
            if result["custom_id"].is_string() {
                *reached = Reached::Parsed;
            }
            Err(Error::Input(failure.message))
        }
    }
}

pub fn seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let lines = [
        r#"{"custom_id": "first", "method": "POST", "url": "/v1/chat/completions", "body": {"model": "a/b:Q4_0", "messages": [{"role": "user", "content": "Gr\u00fc\u00dfe \ud83e\udd80, and half of one: \ud83e"}], "max_tokens": 16}}"#,
        r#"{"custom_id":"2","url":"/v1/embeddings","body":{"input":["One text to embed.",[1,2,3]],"dimensions":1e1}}"#,
    ];
    (0..).zip(lines.map(Vec::from)).collect()
}
