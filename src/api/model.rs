//! A loaded model.

use std::fmt;
use std::path::Path;
use std::sync::mpsc;

use kiln_engine::{EmbedInput, EmbedRequest, Engine, Prompt};

use super::{Error, ModelBuilder, Request, Stream};

/// A model that is loaded onto its device.
///
/// Clones share it, and any thread may use it: requests that overlap are computed together, and
/// prompts that start alike are read once. It is unloaded with its last clone or [`Stream`].
///
/// ```
/// use kiln::{Model, Request};
///
/// # let path = "tests/data/zoo/llama.gguf";
/// let model = Model::open(path)?;
/// std::thread::scope(|scope| {
///     for prompt in ["One", "Two", "Three"] {
///         let request = Request::text(prompt).max_tokens(8);
///         scope.spawn(|| println!("{:?}", model.generate(request).and_then(|it| it.finish())));
///     }
/// });
/// # Ok::<_, kiln::Error>(())
/// ```
#[derive(Clone)]
pub struct Model {
    pub(super) engine: Engine,
}

impl Model {
    /// Loads a model with the defaults of [`ModelBuilder`].
    pub fn open(model: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder(model).load()
    }

    /// Starts to describe how a model is loaded.
    ///
    /// `model` is a GGUF file, a plan, a safetensors folder, a name in Ollama's store, or
    /// `owner/repo[:QUANT]` on Hugging Face. Only the last may use the network, and only with the
    /// `hub` feature. What is downloaded or converted is kept in the `kiln` command's store.
    pub fn builder(model: impl AsRef<Path>) -> ModelBuilder {
        ModelBuilder::new(model.as_ref())
    }

    /// Starts a reply, and returns at once.
    pub fn generate(&self, request: Request) -> Result<Stream, Error> {
        let request = request.checked()?;
        if let (Prompt::Chat(_), Some(fault)) = (&request.prompt, self.engine.template_fault())
            && self.engine.info().generates
        {
            return Err(Error::of(fault.clone()));
        }
        let events = self.engine.stream(request).map_err(Error::refused)?;
        Ok(Stream::new(self.clone(), events))
    }

    /// A vector of length 1 for each text, so that a dot product is a cosine.
    ///
    /// ```
    /// # let path = "tests/data/zoo/bert.gguf";
    /// let model = kiln::Model::open(path)?;
    /// let vectors = model.embed(["a cat", "a dog"])?;
    /// let cosine: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
    /// assert!(cosine.abs() < 1.0);
    /// # Ok::<_, kiln::Error>(())
    /// ```
    pub fn embed(
        &self,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<Vec<f32>>, Error> {
        if self.engine.info().pooling.is_none() {
            let fault = "this model generates text; turn on embeddings when it is loaded";
            return Err(Error::input(fault));
        }
        let mut texts = texts
            .into_iter()
            .map(|text| EmbedInput::Text(text.as_ref().into()));
        let mut rows = Vec::new();
        loop {
            let inputs: Vec<_> = texts.by_ref().take(EmbedRequest::MOST_INPUTS).collect();
            if inputs.is_empty() {
                return Ok(rows);
            }
            let request = EmbedRequest {
                inputs,
                normalize: true,
                truncate: false,
                dimensions: None,
            };
            let (sender, result) = mpsc::channel();
            let ticket = self.engine.embed(request, move |it| drop(sender.send(it)));
            let _ticket = ticket.map_err(|refusal| Error::refused(refusal.after(rows.len())))?;
            let failed = || self.engine.why_stopped();
            let result = result.recv().unwrap_or_else(|_| Err(failed()));
            rows.extend(result.map_err(Error::of)?.rows);
        }
    }

    /// The tokens that [`Request::text`] makes of a text, with those that the model puts around it.
    ///
    /// ```
    /// # let path = "tests/data/zoo/llama.gguf";
    /// let model = kiln::Model::open(path)?;
    /// let tokens = model.tokenize("Hello")?;
    /// assert!(model.detokenize(&tokens)?.ends_with("Hello"));
    /// # Ok::<_, kiln::Error>(())
    /// ```
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        (self.engine.encode(&Prompt::Text(text.into()))).map_err(Error::refused)
    }

    /// The text of tokens, control tokens too. Part of a character becomes U+FFFD.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        self.engine.tokenizer().decode(tokens).map_err(Error::of)
    }

    /// The most tokens of a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.engine.info().context
    }

    /// What it runs on, in words for a person.
    pub fn device(&self) -> &str {
        &self.engine.info().device
    }

    /// The length of the vectors that [`Self::embed`] gives, if it gives any.
    pub fn embedding_width(&self) -> Option<usize> {
        let info = self.engine.info();
        let embeds = info
            .pooling
            .is_some_and(|it| it != kiln_engine::models::Pooling::Rank);
        embeds.then_some(info.embedding_width)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        (f.debug_struct("Model").field("device", &self.device()))
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
