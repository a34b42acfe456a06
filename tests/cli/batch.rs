//! `kiln batch`

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{Kiln, data, kiln};

const FLAGS: &str = "--device cpu -t 1 -c 256";

struct Batch {
    folder: tempfile::TempDir,
}

impl Batch {
    fn new(requests: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("in.jsonl"), requests).unwrap();
        Self { folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self) -> Kiln {
        let command = kiln("batch", self.path("in.jsonl")).flags(FLAGS);
        command.arg("-o").arg(self.path("out.jsonl"))
    }

    fn results(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.path("out.jsonl")).unwrap();
        text.lines().map(|it| it.parse().unwrap()).collect()
    }

    /// Runs a batch in which some requests fail, and returns stderr.
    fn run_with_failures(&self, flags: &str) -> String {
        let output = self.command().flags(flags).output();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{notes}");
        notes
    }
}

fn line(id: impl ToString, url: &str, body: Value) -> String {
    let line = json!({ "custom_id": id.to_string(), "method": "POST", "url": url, "body": body });
    format!("{line}\n")
}

fn completion(id: impl ToString, model: &Path, prompt: &str, tokens: usize) -> String {
    let body = json!({
        "model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": true,
    });
    line(id, "/v1/completions", body)
}

fn text(result: &Value) -> &str {
    let text = result["response"]["body"]["choices"][0]["text"].as_str();
    text.unwrap_or_else(|| panic!("{result}"))
}

#[test]
fn results_keep_the_order_and_are_those_of_each_model_alone() {
    let models = ["zoo/llama.gguf", "zoo/mixtral.gguf"].map(data);
    // The earlier a request, the later it ends.
    let cases = (0..6).map(|at| (&models[at % 2], format!("Line {at}"), 30 - 5 * at));
    let requests = (cases.clone()).map(|(model, prompt, n)| completion(&prompt, model, &prompt, n));
    let embedding = json!({ "model": data("zoo/bert.gguf"), "input": ["a", "b"] });
    let batch = Batch::new(String::from_iter(requests) + &line("e", "/v1/embeddings", embedding));
    let (stdout, notes) = batch.command().succeeds();
    assert!(stdout.is_empty() && notes.lines().count() == 4, "{notes}");
    assert_eq!(batch.folder.path().read_dir().unwrap().count(), 2);

    let results = batch.results();
    for ((model, prompt, tokens), result) in cases.zip(&results) {
        let run = kiln("run", model).flags(FLAGS).arg(&prompt);
        let alone = run.flags(&format!("--raw --temp 0 --ignore-eos -n {tokens}"));
        assert_eq!(text(result).trim(), alone.stdout().trim());
        assert_eq!(result["custom_id"], prompt);
        assert!(result["response"]["status_code"] == 200 && result["error"].is_null());
    }
    assert_eq!(results[6]["response"]["body"]["data"][1]["index"], 1);
}

#[test]
fn every_route_answers() {
    let [llama, reranker] = ["zoo/llama.gguf", "zoo-extra/bert-cross-encoder.gguf"].map(data);
    let messages = json!([{ "role": "user", "content": "a" }]);
    #[rustfmt::skip]
    let requests = [
        ("/v1/chat/completions", json!({ "model": llama, "messages": messages, "max_tokens": 1 })),
        ("/v1/responses", json!({ "model": llama, "input": "a", "max_output_tokens": 1 })),
        ("/v1/rerank", json!({ "model": reranker, "query": "a", "documents": ["b"] })),
    ];
    let batch = Batch::new(String::from_iter(
        requests.map(|(url, body)| line(url, url, body)),
    ));
    batch.command().succeeds();
    let kinds = batch
        .results()
        .into_iter()
        .map(|it| it["response"]["body"]["object"].clone());
    assert!(kinds.eq(["chat.completion", "response", "list"]));
}

#[test]
fn a_bad_line_is_reported_by_its_number_and_only_failures_are_tried_again() {
    let model = data("zoo/llama.gguf");
    let good = |id| completion(id, &model, "a", 2).into_bytes();
    let post = |id, body| line(id, "/v1/completions", body).into_bytes();
    #[rustfmt::skip]
    let cases = [
        (good("first"), None),
        (b"{\"custom_id\": \"cut\n".to_vec(), Some("is not JSON")),
        (b"{\"custom_id\": \"caf\xE9\"}\n".to_vec(), Some("is not UTF-8")),
        (b"[]\n".to_vec(), Some("as its custom_id")),
        (good("first"), Some("line 2 has this custom_id")),
        (line("url", "/slots/0", json!({})).into(), Some("url is not one of")),
        (post("stream", json!({ "prompt": "a", "stream": true })), Some("cannot stream")),
        (post("unnamed", json!({ "prompt": "a" })), Some("names no model")),
        (completion("absent", Path::new("absent.gguf"), "a", 2).into(), Some("cannot load `absent.gguf`")),
        (completion("long", &model, &"a b ".repeat(100), 2).into(), Some("raise -c")),
        (good("last"), None),
    ];
    let lines = cases.iter().flat_map(|(line, _)| line.clone());
    let batch = Batch::new(Vec::from_iter([b'\n'].into_iter().chain(lines)));
    let (notes, results) = (batch.run_with_failures("-c 64"), batch.results());
    assert!(notes.contains("error: 9 of 11 requests failed"), "{notes}");
    assert_eq!(results.len(), cases.len());
    for ((number, (_, fault)), result) in (2..).zip(&cases).zip(&results) {
        let message = result["error"]["message"].as_str();
        assert_eq!(message.is_some(), fault.is_some(), "{result}");
        if let Some((message, fault)) = message.zip(*fault) {
            assert!(
                message.contains(fault) && result["error"]["line"] == number,
                "{result}"
            );
            assert!(
                notes.contains(&format!("line {number}: {message}\n")),
                "{notes}"
            );
        }
    }
    assert_eq!(results[9]["response"]["status_code"], 400);
    assert_eq!(results[9]["error"]["code"], "context_length_exceeded");

    let (notes, again) = (batch.run_with_failures("-c 1024"), batch.results());
    assert!(notes.contains("Resuming with the 2 results"), "{notes}");
    assert!(again[0] == results[0] && again[9]["error"].is_null());
}

#[test]
fn a_killed_batch_resumes_where_it_was() {
    let model = data("zoo/llama.gguf");
    let requests = (0..200).map(|at| completion(at, &model, &format!("{at}"), 20));
    let batch = Batch::new(String::from_iter(requests));
    let journal = batch.path("out.jsonl.resume");
    let mut child = batch.command().0.stderr(Stdio::null()).spawn().unwrap();
    while !fs::read(&journal).is_ok_and(|it| it.split(|&byte| byte == b'\n').count() > 3) {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(!batch.path("out.jsonl").exists());
    // The kill is made to fall within a write.
    let mut kept = fs::read(&journal).unwrap();
    kept.truncate(kept.len() - 9);
    fs::write(&journal, &kept).unwrap();

    let notes = batch.command().succeeds().1;
    let (kept, resumed) = (String::from_utf8_lossy(&kept), batch.results());
    let is_kept = |result: &&Value| kept.contains(&result.to_string());
    let count = resumed.iter().filter(is_kept).count();
    assert!(
        count > 0 && notes.contains(&format!("with the {count} results")),
        "{notes}"
    );
    assert!(!batch.command().succeeds().1.contains("Resuming"));
    assert!(
        batch
            .results()
            .iter()
            .map(text)
            .eq(resumed.iter().map(text))
    );
}

#[test]
fn a_journal_of_version_1_is_resumed_only_for_the_same_request_and_model() {
    let saved = || {
        let batch = Batch::new(fs::read(data("batch/in.jsonl")).unwrap());
        fs::copy(
            data("batch/out.jsonl.resume"),
            batch.path("out.jsonl.resume"),
        )
        .unwrap();
        batch
    };
    // The model is not there, and is not needed.
    let batch = saved();
    batch.command().flags("-m tiny.gguf").succeeds();
    assert_eq!(
        batch.results()[0]["response"]["body"]["usage"]["completion_tokens"],
        3
    );
    saved()
        .command()
        .flags("-m other.gguf")
        .fails(1, "other.gguf");
}

#[test]
fn a_file_as_windows_saves_it_gives_the_same_results() {
    let model = data("zoo/llama.gguf");
    let plain = completion(1, Path::new("gpt-4o"), "Grüße", 8) + &completion(2, &model, "b", 8);
    let saved = format!("\u{FEFF}{}", plain.replace('\n', "\r\n"));
    let wide = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
    let texts = [plain.into_bytes(), saved.into_bytes(), wide].map(|bytes| {
        let batch = Batch::new(bytes);
        batch.command().arg(&model).succeeds();
        Vec::from_iter(batch.results().iter().map(|it| text(it).to_owned()))
    });
    assert!(texts.iter().all(|it| it.len() == 2 && *it == texts[0]));
}

#[test]
fn no_other_file_is_replaced() {
    let batch = Batch::new(completion(1, &data("zoo/llama.gguf"), "a", 1));
    let onto_input = batch.command().arg("-o").arg(batch.path("in.jsonl"));
    onto_input.fails(1, "would replace the input");
    batch.command().succeeds();
    let results = batch.results();
    fs::write(
        batch.path("in.jsonl"),
        completion(1, Path::new("absent.gguf"), "a", 1),
    )
    .unwrap();
    assert!(batch.run_with_failures("").contains("left as it was") && batch.results() == results);
    fs::write(batch.path("out.jsonl.resume"), "mine").unwrap();
    batch.command().fails(1, "is not a batch's");
    assert_eq!(fs::read(batch.path("out.jsonl.resume")).unwrap(), b"mine");
    Batch::new(r#"{"custom_id": "a", "url": "/v1/completions", "body": {}, "max_tokens": 1}"#)
        .command()
        .fails(1, "`max_tokens` lies outside");
    Batch::new("\n").command().fails(1, "is empty");
    Batch::new("a,b\n1,2\n")
        .command()
        .fails(1, "has no request: line 1");
    let swapped = kiln("batch", data("zoo/llama.gguf")).flags("in.jsonl -o");
    (swapped.arg(batch.path("out.jsonl"))).fails(1, "give the file of requests first");
}
