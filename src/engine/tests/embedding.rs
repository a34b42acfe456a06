use super::*;

fn embed(engine: &Engine, texts: &[Vec<u32>], truncate: bool) -> Result<Embeddings, Refusal> {
    let (sender, result) = mpsc::channel();
    let request = EmbedRequest {
        inputs: texts.iter().cloned().map(EmbedInput::Tokens).collect(),
        normalize: true,
        truncate: truncate.then(Truncation::default),
        dimensions: Some(8),
    };
    let _ticket = engine.embed(request, move |it| sender.send(it).unwrap())?;
    Ok(result.recv().unwrap().unwrap())
}

#[test]
fn texts_in_a_batch_get_the_mean_of_their_own_rows() {
    for name in ["bert", "llama", "qwen35"] {
        let mut settings = settings(2);
        (settings.embeddings, settings.pooling) = (true, Some(Pooling::Mean));
        settings.sizes.context = Some(64);
        let texts: Vec<_> = (1..=64).map(|len| random_tokens(len as u64, len)).collect();
        let result = embed(&start(model(name), settings.clone()), &texts, false).unwrap();
        assert_eq!((result.rows.len(), result.tokens), (64, 64 * 65 / 2));

        (settings.sizes.step.tokens, settings.sizes.step.outputs) = (64, 64);
        let hidden = compiled(name)
            .with_signature(Pooling::Mean.input())
            .unwrap();
        let mut runtime = runtime(&hidden, &settings.sizes).unwrap();
        for (tokens, row) in texts.iter().zip(&result.rows) {
            let (mut sequence, mut sum) = (runtime.begin().unwrap(), [0.0; 8]);
            let feed = Feed::new(&mut sequence, tokens, tokens.len());
            let add = |row: &[f32]| {
                sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
                Ok(())
            };
            runtime.feed(feed, add).unwrap();
            runtime.end(sequence);
            let length = sum.iter().map(|x| x * x).sum::<f32>().sqrt();
            assert_eq!(row.len(), 8);
            assert!(
                sum.iter()
                    .zip(row)
                    .all(|(a, b)| (a / length - b).abs() < 1e-5),
                "{name}"
            );
        }
    }
}

#[test]
fn an_overlong_text_is_named_by_its_index_or_cut_on_request() {
    let mut settings = settings(1);
    (settings.sizes.context, settings.pooling) = (Some(20), Some(Pooling::Cls));
    let (engine, long) = (start(model("bert"), settings.clone()), random_tokens(1, 30));
    let texts = [[&long[..19], &long[29..]].concat(), long];
    assert!(matches!(
        embed(&engine, &texts, false),
        Err(Refusal::Overflow {
            pictures: 0,
            prompt: 30,
            context: 20,
            index: Some(1)
        })
    ));
    let rows = embed(&engine, &texts, true).unwrap().rows;
    assert_eq!(rows[0], rows[1]);

    assert!(matches!(
        engine.stream(request(&[9], 1, 1)),
        Err(Refusal::Unsupported(_))
    ));
    let generator = start(model("llama"), settings);
    assert!(matches!(
        embed(&generator, &texts, true),
        Err(Refusal::Unsupported(_))
    ));
}

#[test]
fn beside_a_generator_the_cache_grows_with_the_texts_and_a_refusal_fails_one_request() {
    let mut settings = settings(1);
    (settings.embeddings, settings.sizes.context) = (true, Some(5000));
    let (loads, loaded) = mpsc::channel();
    let load = move |model: &_, sizes: &Sizes, _: &dyn kiln_base::progress::Progress| {
        loads.send(sizes.longest).unwrap();
        match sizes.longest {
            Some(8192) => Err(Error::Device("there is no room".into())),
            _ => runtime(model, sizes),
        }
    };
    let engine =
        Engine::start_with(model("llama"), settings, String::new(), load, &Silent).unwrap();
    let embed = |len| {
        let (sender, result) = mpsc::channel();
        let request = EmbedRequest {
            inputs: vec![EmbedInput::Tokens(random_tokens(1, len))],
            normalize: false,
            truncate: None,
            dimensions: None,
        };
        let _ticket = engine.embed(request, move |it| sender.send(it).unwrap());
        result.recv().unwrap().map(|it| it.rows)
    };
    let short = embed(30).unwrap();
    assert_ne!(embed(1100).unwrap(), short);
    assert!(embed(4500).is_err() && engine.failure().is_none());
    assert_eq!(embed(30).unwrap(), short);
    let rooms = [None, Some(1024), Some(2048), Some(8192), Some(1024)];
    assert_eq!(Vec::from_iter(loaded.try_iter()), rooms);
}
