//! The Rust API, against the command and the references.

pub mod adapter;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use kiln::{
    CacheType, Device, ErrorKind, Event, Finish, Message, Model, ModelBuilder, Reply, Request,
};

use crate::support::{Array, Kiln, Reference, data, kiln};

const TEMPLATE: &str =
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";

fn tiny() -> ModelBuilder {
    let builder = Model::builder(data("zoo/llama.gguf"));
    builder.device(Device::Cpu).threads(1).context(256)
}

fn reply(model: &Model, request: Request) -> Reply {
    model.generate(request).unwrap().finish().unwrap()
}

/// GPT-2's family has no chat format to fall back on.
fn chat_without_template() -> kiln::Error {
    let builder = Model::builder(data("zoo/gpt2.gguf")).device(Device::Cpu);
    let request = Request::chat([Message::user("a")]);
    builder.load().unwrap().generate(request).unwrap_err()
}

fn endless(prompt: &str) -> Request {
    Request::text(prompt).sampler("ignore_eos", true)
}

fn adapter_for(target: &str, folder: &Path) -> PathBuf {
    let path = folder.join(format!("{target}.gguf"));
    adapter::write(&path, &data("zoo/llama.gguf"), target);
    path
}

/// Each token of a greedy reply, with its log-probability.
fn scored_tokens(builder: ModelBuilder) -> Vec<(u32, f32)> {
    let request = endless("hello").temperature(0.0).max_tokens(8).logprobs(0);
    let reply = reply(&builder.load().unwrap(), request);
    let logprobs = reply.logprobs.iter().map(|position| position.logprob);
    reply.tokens.into_iter().zip(logprobs).collect()
}

/// The same from the command, to which `add_flags` gives the builder's settings.
fn scored_by_the_command(add_flags: impl FnOnce(Kiln) -> Kiln) -> Vec<(u32, f32)> {
    let run = kiln("run", data("zoo/llama.gguf"))
        .flags("--device cpu -t 1 -c 256 --raw -p hello --ignore-eos --temp 0 -n 8 --n-probs 0");
    let parse = |line| {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        let (id, logprob) = (line["id"].as_u64(), line["logprob"].as_f64());
        (id.unwrap() as u32, logprob.unwrap() as f32)
    };
    add_flags(run).stdout().lines().map(parse).collect()
}

/// Checks the likeliest token after each of the reference's first few prefixes.
fn agrees_with_transformers(model: &Model) {
    let Reference {
        tokens, expected, ..
    } = Reference::named("zoo", "llama");
    for (len, logits) in (1..=12).zip(expected.numbers.chunks(expected.shape[1])) {
        let request = Request::tokens(&tokens[..len])
            .temperature(0.0)
            .max_tokens(1);
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let chosen = reply(model, request).tokens[0];
        assert!(logits[chosen as usize] > most - 0.02, "after {len}");
    }
}

#[test]
fn a_gguf_and_both_kinds_of_plan_choose_what_transformers_does() {
    for path in ["zoo/llama.gguf", "plans/version-1.kiln"] {
        agrees_with_transformers(
            &Model::builder(data(path))
                .device(Device::Cpu)
                .load()
                .unwrap(),
        );
    }
    let packed = Model::open(data("plans/packed-1.kiln")).unwrap();
    assert_eq!(reply(&packed, endless("a").max_tokens(3)).tokens.len(), 3);
}

#[test]
fn the_pieces_the_reply_and_the_command_give_one_text() {
    let model = tiny().chat_template(TEMPLATE).load().unwrap();
    let request = Request::chat([Message::system("Be brief."), Message::user("hello")]);
    let request = request.seed(3).sampler("top_k", 5).max_tokens(20);
    let mut stream = model.generate(request).unwrap();
    // The stream keeps the model.
    drop(model);
    let text = |event| match event {
        Ok(Event::Text(text)) => text,
        other => panic!("{other:?}"),
    };
    let pieces: String = stream.by_ref().map(text).collect();
    assert!(stream.next().is_none());
    assert_eq!(stream.finish().unwrap().text, pieces);

    let run =
        kiln("run", data("zoo/llama.gguf")).flags("--device cpu --seed 3 --top-k 5 -n 20 -p hello");
    let run = run
        .arg("--chat-template")
        .arg(TEMPLATE)
        .arg("-sys")
        .arg("Be brief.");
    assert_eq!(run.stdout(), pieces + "\n");
}

#[test]
fn many_threads_get_what_each_gets_alone() {
    let model = tiny().parallel(3).load().unwrap();
    let ask = |seed: u64| {
        reply(
            &model,
            endless(&"ab ".repeat(seed as usize + 1))
                .seed(seed)
                .max_tokens(30),
        )
        .tokens
    };
    let alone: Vec<_> = (0..12).map(ask).collect();
    let together: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..12).map(|seed| scope.spawn(move || ask(seed))).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    });
    assert_eq!(together, alone);
}

#[test]
fn a_reply_says_why_it_ended() {
    let model = tiny().load().unwrap();
    let finish = |request| reply(&model, request).finish;
    assert_eq!(finish(endless("a").max_tokens(2)), Finish::MaxTokens);
    assert_eq!(finish(endless("a")), Finish::ContextFull);
    assert_eq!(
        finish(Request::text("a").grammar(r#"root ::= "yes""#)),
        Finish::Complete
    );
    let stopped = reply(&model, Request::text("a").regex("one two").stop("e t"));
    assert_eq!((&stopped.text[..], stopped.finish), ("on", Finish::Stop));
    let again = reply(&model, endless(&"ab ".repeat(30)).max_tokens(1));
    let cached = reply(&model, endless(&"ab ".repeat(30)).max_tokens(1)).cached_tokens;
    assert_eq!(cached, again.prompt_tokens - 1);
}

#[test]
fn a_reply_is_cancelled_while_it_waits_or_runs_and_by_being_dropped() {
    let model = tiny().parallel(1).context(1 << 20).load().unwrap();
    let [mut running, waiting] = [(); 2].map(|()| model.generate(endless("a")).unwrap());
    running.next().unwrap().unwrap();
    for (stream, has_text) in [(waiting, false), (running, true)] {
        let canceller = stream.canceller();
        thread::spawn(move || canceller.cancel());
        let reply = stream.finish().unwrap();
        assert_eq!(
            (reply.finish, !reply.text.is_empty()),
            (Finish::Cancelled, has_text)
        );
    }
    // This would hold the only place for a million tokens.
    drop(model.generate(endless("a")));
    assert_eq!(reply(&model, endless("a").max_tokens(1)).tokens.len(), 1);
}

#[test]
fn a_schema_and_a_tool_shape_the_reply() {
    let schema = r#"{"type": "object", "properties": {"on": {"type": "boolean"}},
                     "required": ["on"], "additionalProperties": false}"#;
    let is_fit =
        |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap()["on"].is_boolean();
    let model = tiny().context(2048).chat_template(TEMPLATE).load().unwrap();
    let mut messages = vec![Message::user("lights")];
    assert!(is_fit(
        &reply(
            &model,
            Request::chat(messages.clone()).json_schema(schema).seed(1)
        )
        .text
    ));

    let with_tool = |messages: &[Message]| {
        Request::chat(messages.to_vec())
            .tool("switch", "Sets the lights", schema)
            .seed(1)
    };
    let first = reply(&model, with_tool(&messages).require_tool());
    let call = first.tool_calls[0].clone();
    assert!(call.name == "switch" && is_fit(&call.arguments));
    messages.extend([first.clone().into(), Message::tool(call.id, "done")]);
    let second = reply(&model, with_tool(&messages).max_tokens(1));
    assert!(second.prompt_tokens > first.prompt_tokens + call.arguments.len() / 4);
}

#[test]
fn embeddings_and_tokens_are_the_command_s() {
    let path = data("zoo/bert.gguf");
    let model = Model::builder(&path).device(Device::Cpu).load().unwrap();
    let printed = |command, flags| {
        kiln(command, &path)
            .flags(flags)
            .arg("-p")
            .arg("a cat")
            .stdout()
    };
    let tokens: Vec<u32> = serde_json::from_str(&printed("tokenize", "")).unwrap();
    assert_eq!(model.tokenize("a cat").unwrap(), tokens);
    let expected = kiln("embed", &path)
        .flags("--device cpu")
        .array(&tokens)
        .numbers;
    let rows = model.embed(["the dog", "a cat"]).unwrap();
    assert_eq!(
        (&rows[1], model.embedding_width()),
        (&expected, Some(expected.len()))
    );
    assert_ne!(rows[0], rows[1]);
    assert!(model.embed([""; 0]).unwrap().is_empty());

    let first = Model::builder(&path)
        .device(Device::Cpu)
        .pooling(kiln::Pooling::Cls);
    let expected = kiln("embed", &path)
        .flags("--device cpu --pooling cls")
        .array(&tokens);
    assert_eq!(
        first.load().unwrap().embed(["a cat"]).unwrap(),
        [expected.numbers]
    );

    let both = tiny().embeddings(true).load().unwrap();
    assert_eq!(
        Some(both.embed(["a"]).unwrap()[0].len()),
        both.embedding_width()
    );
}

#[test]
fn log_probabilities_are_those_of_transformers_logits() {
    let Reference {
        tokens, expected, ..
    } = Reference::named("zoo", "llama");
    let logits = expected.numbers.chunks(expected.shape[1]).nth(7).unwrap();
    let log_total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let is_close = |logprob: f32, logit: f32| (logprob - (logit - log_total)).abs() < 0.02;
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));

    let model = tiny().load().unwrap();
    let request = || {
        let request = Request::tokens(&tokens[..8]).sampler("ignore_eos", true);
        request.temperature(2.0).seed(1).max_tokens(4)
    };
    let scored = reply(&model, request().logprobs(3));
    let first = &scored.logprobs[0];
    assert_eq!((scored.logprobs.len(), first.top.len()), (4, 3));
    assert!(is_close(first.logprob, logits[scored.tokens[0] as usize]));
    for (&(token, logprob), &logit) in first.top.iter().zip(&sorted) {
        assert!(is_close(logprob, logit) && is_close(logprob, logits[token as usize]));
    }

    let by_name = reply(&model, request().sampler("n_probs", 3));
    assert_eq!(by_name.logprobs, scored.logprobs);
    let plain = reply(&model, request());
    assert_eq!((plain.tokens, plain.logprobs), (scored.tokens, vec![]));
    // The tokens that a constraint forces have log-probabilities too.
    let forced = reply(&model, Request::text("a").regex("one two").logprobs(0));
    assert_eq!(forced.logprobs.len(), forced.tokens.len());
}

#[test]
fn adapters_change_a_reply_as_they_change_the_command_s() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = ["blk.0.attn_v.weight", "blk.1.ffn_down.weight"]
        .map(|target| adapter_for(target, folder.path()));
    let adapted = scored_tokens(tiny().lora(&first, 1.0).lora(&second, -0.5));
    let expected = scored_by_the_command(|run| {
        let scaled = format!("{}:-0.5", second.display());
        run.arg("--lora")
            .arg(&first)
            .arg("--lora-scaled")
            .arg(scaled)
    });
    assert_eq!(adapted, expected);
    assert_ne!(adapted, scored_tokens(tiny().lora(&first, 1.0)));
}

#[test]
fn cache_types_change_a_reply_as_they_change_the_command_s() {
    let cached = |keys, values| scored_tokens(tiny().cache_type_k(keys).cache_type_v(values));
    let quantised = cached(CacheType::Q8_0, CacheType::Q4_0);
    let expected = scored_by_the_command(|run| run.flags("-ctk q8_0 -ctv q4_0"));
    assert_eq!(quantised, expected);
    let plain = cached(CacheType::F16, CacheType::F16);
    assert_eq!(plain, scored_by_the_command(|run| run));
    assert_ne!(quantised, plain);
}

#[test]
fn speculation_changes_no_token() {
    let tokens = |builder: ModelBuilder| {
        let request = endless(&"ab cd ".repeat(8)).seed(5).max_tokens(60);
        reply(&builder.load().unwrap(), request).tokens
    };
    let (plain, drafted) = (tokens(tiny()), tiny().draft_model(data("zoo/llama.gguf")));
    assert_eq!(tokens(drafted.clone()), plain);
    assert_eq!(tokens(tiny().prompt_lookup(true)), plain);
    assert_eq!(tokens(drafted.prompt_lookup(true)), plain);
}

#[test]
fn a_reranker_scores_as_transformers_does() {
    let (query, document) = ("whatisakiln", "anovenforfiringclayintopottery");
    for name in ["xlm-roberta-reranker", "qwen3-reranker"] {
        let logits = Array::read(&data(&format!("zoo-extra/{name}.npy"))).numbers;
        let expected = match name {
            "qwen3-reranker" => logits[0] - logits[1],
            _ => logits[0],
        };
        let builder = Model::builder(data(&format!("zoo-extra/{name}.gguf")));
        let model = builder.device(Device::Cpu).threads(1).load().unwrap();
        // There are more documents than the library queues at once.
        let documents = std::iter::repeat_n("a", 300).chain([document]);
        let scores = model.rank(query, documents).unwrap();
        assert_eq!(scores.len(), 301);
        assert!((scores[300] - expected).abs() < 5e-3, "{name}: {expected}");
        assert_ne!(scores[0], scores[300]);
        assert!(model.rank(query, [""; 0]).unwrap().is_empty());
    }
}

#[test]
fn a_remedy_names_the_builder_s_method_and_never_a_flag() {
    let folder = tempfile::tempdir().unwrap();
    let adapter = adapter_for("blk.0.attn_v.weight", folder.path());
    let load = |builder: ModelBuilder| builder.load().unwrap_err();
    let model = tiny().load().unwrap();
    let generate = |request| model.generate(request).unwrap_err();
    for (error, remedy) in [
        (generate(Request::text("ab ".repeat(999))), "`context`"),
        (load(tiny().context(usize::MAX)), "`context`"),
        (
            chat_without_template(),
            "give one when it is loaded, or give a text",
        ),
        (load(tiny().chat_template("{% if")), "`chat_template`"),
        (model.embed(["a"]).unwrap_err(), "`embeddings`"),
        (load(Model::builder(adapter)), "`lora`"),
        (load(tiny().device(Device::Gpu(99))), "GPU"),
    ] {
        let text = error.to_string();
        let names_flag = (text.split([' ', '`', '('])).any(|word| word.starts_with('-'));
        assert!(text.contains(remedy) && !names_flag, "{text}");
    }
}

#[test]
fn each_mistake_has_its_kind_and_harms_nothing() {
    use ErrorKind::{Input, Io, TooLong};
    let load = |builder: ModelBuilder| builder.load().unwrap_err();
    let model = tiny().load().unwrap();
    let generate = |request| model.generate(request).unwrap_err();
    let text = || Request::text("a");
    for (error, kind, words) in [
        (load(Model::builder("no\nsuch.gguf")), Io, "no such.gguf"),
        (
            load(Model::builder(data("zoo/manifest.json"))),
            ErrorKind::Model,
            "GGUF",
        ),
        (
            load(tiny().device(Device::Gpu(99))),
            ErrorKind::Device,
            "GPU",
        ),
        (load(tiny().threads(0)), Input, "threads cannot be 0"),
        (load(tiny().parallel(usize::MAX)), Input, "use 1 to 256"),
        (load(tiny().chat_template("{% if")), Input, "template"),
        (
            generate(Request::text("ab ".repeat(999))),
            TooLong,
            "holds 256",
        ),
        (generate(Request::tokens([9999])), Input, "9999"),
        (generate(Request::tokens([])), Input, "empty"),
        (chat_without_template(), Input, "no chat template"),
        (generate(text().temperature(f32::NAN)), Input, "temperature"),
        (generate(text().sampler("top_q", 1).seed(1)), Input, "top_q"),
        (generate(text().json_schema("{")), Input, "not JSON"),
        (generate(text().regex("(")), Input, "regular expression"),
        (generate(text().reasoning(true)), Input, "needs a chat"),
        (model.embed(["a"]).unwrap_err(), Input, "embeddings"),
        (model.detokenize(&[9999]).unwrap_err(), Input, "9999"),
        (model.rank("a", ["b"]).unwrap_err(), Input, "use a reranker"),
        (generate(text().logprobs(1001)), Input, "use 0 to 1000"),
        (
            load(tiny().lora("a.gguf", f32::NAN)),
            Input,
            "cannot be NaN",
        ),
        (load(tiny().lora("a.gguf", f32::INFINITY)), Input, "finite"),
        (load(tiny().lora("missing.gguf", 1.0)), Io, "missing.gguf"),
        (
            load(tiny().lora(data("zoo/llama.gguf"), 1.0)),
            ErrorKind::Model,
            "not a LoRA adapter",
        ),
        (
            load(tiny().draft_model(data("zoo/bert.gguf"))),
            Input,
            "cannot generate",
        ),
    ] {
        assert!(
            error.kind() == kind && error.to_string().contains(words),
            "{error:?}"
        );
    }
    assert_eq!(reply(&model, endless("a").max_tokens(2)).tokens.len(), 2);
}

#[test]
fn notices_go_to_the_caller() {
    let folder = tempfile::tempdir().unwrap();
    let plan = folder.path().join("old.kiln");
    std::fs::copy(data("plans/packed-1.kiln"), &plan).unwrap();
    crate::plans::edit(&plan, "\"key\":\"kiln", "\"key\":\"oven");
    let heard = Arc::new(Mutex::new(String::new()));
    let ear = heard.clone();
    let builder = Model::builder(plan).on_notice(move |text| ear.lock().unwrap().push_str(text));
    builder.device(Device::Cpu).load().unwrap();
    assert!(heard.lock().unwrap().contains("another version"));
}

#[cfg(feature = "gpu")]
#[test]
fn a_lent_device_with_core_limits_is_shared_and_keeps_its_handler() {
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicBool, AtomicUsize};

    use kiln::wgpu;
    use pollster::block_on;

    if !crate::support::devices().contains(&"gpu") {
        return;
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    let adapter =
        block_on(wgpu::Instance::new(descriptor).request_adapter(&Default::default())).unwrap();
    let (device, queue) = block_on(adapter.request_device(&Default::default())).unwrap();
    let errors = Arc::new(AtomicUsize::new(0));
    let counter = errors.clone();
    device.on_uncaptured_error(Arc::new(move |_| _ = counter.fetch_add(1, Relaxed)));
    let model = tiny().wgpu(&adapter, &device, &queue).load().unwrap();
    assert!(model.device().contains(&adapter.get_info().name));

    // The owner submits and polls as a render loop would, and then makes a mistake.
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                queue.submit([]);
                device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
                thread::yield_now();
            }
        });
        let outcome = scope.spawn(|| agrees_with_transformers(&model)).join();
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
    drop(device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: u64::MAX,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    }));
    assert_eq!(errors.load(Relaxed), 1);
    agrees_with_transformers(&model);

    device.destroy();
    let outcome = model
        .generate(endless("b").max_tokens(4))
        .and_then(|it| it.finish());
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Device);
    assert_eq!(errors.load(Relaxed), 1);
}

#[test]
fn a_message_with_a_picture_and_a_sound_is_answered_as_by_the_command() {
    let [path, picture, sound] =
        ["gemma4-audio.gguf", "a.png", "short.wav"].map(|name| data("media").join(name));
    let builder = || Model::builder(&path).device(Device::Cpu).context(1024);
    let read = |path| std::fs::read(path).unwrap();
    let question = Message::user("What?")
        .image(read(&picture))
        .audio(read(&sound));
    let request = || Request::chat([Message::system("Look."), question.clone()]);
    let answer = |builder: ModelBuilder| {
        let request = request().temperature(0.0).max_tokens(8);
        reply(&builder.load().unwrap(), request).text + "\n"
    };
    let run = |flags| {
        let run = kiln("run", &path).flags("--device cpu -n 8 --temp 0 -sys Look. -p What?");
        let run = run.arg("--image").arg(&picture).arg("--audio").arg(&sound);
        run.flags(flags).stdout()
    };
    let [whole, small] = ["", "--image-max-tokens 4"].map(run);
    assert_ne!(whole, small);
    assert_eq!(answer(builder().use_mmproj(false).use_mmproj(true)), whole);
    assert_eq!(answer(builder().image_max_tokens(4)), small);

    let senses = |model: &Model| (model.supports_images(), model.supports_audio());
    assert_eq!(senses(&builder().load().unwrap()), (true, true));
    let sees = Model::builder(data("media/gemma3.gguf")).device(Device::Cpu);
    assert_eq!(senses(&sees.load().unwrap()), (true, false));
    let blind = builder().use_mmproj(false).load().unwrap();
    assert_eq!(senses(&blind), (false, false));
    let error = blind.generate(request()).unwrap_err();
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains("`mmproj`"));
    let error = builder()
        .mmproj(data("media/missing.gguf"))
        .load()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
}
