//! SmolLM2, which the first run downloads and converts.

use crate::support::{devices, kiln};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
fn a_real_model_answers_and_then_needs_no_network() {
    let ask = |device| {
        let command = kiln("run", MODEL)
            .flags("--temp 0 -n 7 --device")
            .arg(device);
        command.arg("What is the capital of France?")
    };
    for device in devices() {
        let (answer, notes) = ask(device).succeeds();
        // transformers' greedy answer, as far as its choices are not near ties.
        assert_eq!(answer, "The capital of France is Paris.\n");
        assert!(notes.contains("tokens/s"));
    }

    // A hub that never answers: a request to it would fail the run.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let story = |seed: &str| {
        let command = kiln("run", MODEL).env("HF_ENDPOINT", &endpoint);
        command
            .flags("--device cpu --raw -p Once -n 16 --seed")
            .arg(seed)
            .stdout()
    };
    assert_eq!(story("1"), story("1"));
    assert_ne!(story("1"), story("2"));
}
