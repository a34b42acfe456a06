//! A loaded model.

use std::fmt;
use std::sync::mpsc;

use kiln_base::Cause;
use kiln_base::media::MediaKind;
use kiln_engine::models::Pooling;
use kiln_engine::{EmbedInput, EmbedRequest, Engine, Prompt};

use super::{Error, Request, Stream};

/// Each pair holds a copy of the query, so fewer pairs than texts are queued at once.
const PAIRS_PER_BATCH: usize = 256;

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
    /// Starts a reply, and returns as soon as its pictures and sounds, if any, are decoded.
    pub fn generate(&self, request: Request) -> Result<Stream, Error> {
        let request = request.checked()?;
        if let (Prompt::Chat(_), Some(fault)) = (&request.prompt, self.engine.template_fault())
            && self.engine.info().generates
        {
            return Err(Error::of(fault.clone()));
        }
        let events = self.engine.stream(request).map_err(Error::refused)?;
        Ok(Stream::new(self.engine.clone(), events))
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
            return Err(Error::of(Cause::EmbeddingsOff.into()));
        }
        let inputs = (texts.into_iter()).map(|text| EmbedInput::Text(text.as_ref().into()));
        self.pooled_rows(inputs, EmbedRequest::MOST_INPUTS)
    }

    /// A reranker's score for each document, in the order given. A higher score means that the
    /// document answers the query better.
    ///
    /// A score is the classifier's first logit, with no sigmoid. For Qwen3's rerankers it is the
    /// logit of "yes" less that of "no".
    pub fn rank(
        &self,
        query: &str,
        documents: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<f32>, Error> {
        if self.engine.info().pooling != Some(Pooling::Rank) {
            return Err(Error::input("this model cannot rank; use a reranker"));
        }
        let pairs = documents.into_iter().map(|document| EmbedInput::Pair {
            query: query.into(),
            document: document.as_ref().into(),
        });
        let rows = self.pooled_rows(pairs, PAIRS_PER_BATCH)?;
        Ok(rows
            .iter()
            .map(|logits| self.engine.relevance(logits))
            .collect())
    }

    /// The embedding or the classifier's logits for each input, computed `batch` inputs at a time.
    fn pooled_rows(
        &self,
        mut inputs: impl Iterator<Item = EmbedInput>,
        batch: usize,
    ) -> Result<Vec<Vec<f32>>, Error> {
        let mut rows = Vec::new();
        loop {
            let inputs: Vec<_> = inputs.by_ref().take(batch).collect();
            if inputs.is_empty() {
                return Ok(rows);
            }
            let request = EmbedRequest {
                inputs,
                normalize: true,
                truncate: None,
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

    /// Whether it reads the pictures of [`Message::image`](crate::Message::image).
    pub fn supports_images(&self) -> bool {
        self.engine.tower(MediaKind::Image).is_ok()
    }

    /// Whether it reads the sounds of [`Message::audio`](crate::Message::audio).
    pub fn supports_audio(&self) -> bool {
        self.engine.tower(MediaKind::Audio).is_ok()
    }

    /// What it runs on, in words for a person.
    pub fn device(&self) -> &str {
        &self.engine.info().device
    }

    /// The length of the vectors that [`Self::embed`] gives, if it gives any.
    pub fn embedding_width(&self) -> Option<usize> {
        let info = self.engine.info();
        let embeds = info.pooling.is_some_and(|it| it != Pooling::Rank);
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
