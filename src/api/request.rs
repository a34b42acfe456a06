//! What a model is asked for.

use kiln_engine::Prompt;
use kiln_text::sample::Seed;
use kiln_text::{Conversation, Grammar, Tool, ToolChoice};
use serde_json::Value;

use super::{Error, Message};

/// A prompt, and how to answer it.
///
/// A sampler setting that is not given comes from the model's file, or else is llama.cpp's default.
/// A wrong value is reported by [`Model::generate`](crate::Model::generate).
///
/// ```
/// use kiln::{Model, Request};
///
/// # let path = "tests/data/zoo/llama.gguf";
/// let model = Model::open(path)?;
/// let request = Request::text("The year is ").regex("20[0-9]{2}").seed(7);
/// let year: u32 = model.generate(request)?.finish()?.text.parse()?;
/// assert!((2000..2100).contains(&year));
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request(Result<kiln_engine::Request, Error>);

// Only a conversation's own template is not unwind-safe, and the library never sets one.
impl std::panic::UnwindSafe for Request {}
impl std::panic::RefUnwindSafe for Request {}

impl Request {
    /// Asks for the assistant's next turn, through the model's chat template.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::new(Prompt::Chat(Conversation {
            messages: messages.into_iter().map(|message| message.0).collect(),
            ..Conversation::default()
        }))
    }

    /// Continues a text as it is. It may spell control tokens, so give users' words to
    /// [`Self::chat`].
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Prompt::Text(text.into()))
    }

    /// Continues these tokens, and adds no special ones.
    pub fn tokens(tokens: impl Into<Vec<u32>>) -> Self {
        Self::new(Prompt::Tokens(tokens.into()))
    }

    /// The most tokens of the reply. Without it, a reply ends with its turn or with the context.
    pub fn max_tokens(self, count: usize) -> Self {
        self.with(|request| request.max_tokens = Some(count))
    }

    /// Ends the reply before this text. It can be given several times.
    pub fn stop(self, text: impl Into<String>) -> Self {
        self.with(|request| request.stop.push(text.into()))
    }

    /// How freely tokens are chosen; 0 always takes the likeliest.
    pub fn temperature(self, temperature: f32) -> Self {
        self.with(|request| request.sampling.temperature = Some(temperature))
    }

    /// Makes the reply repeatable. On the CPU it is the same whatever else the model is doing.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|request| request.sampling.seed = Some(Seed(seed.into())))
    }

    /// Fills [`Reply::logprobs`](crate::Reply::logprobs), with the `top` likeliest tokens at each
    /// position, from 0 to 1,000. This is the sampler's setting `n_probs`.
    pub fn logprobs(self, top: usize) -> Self {
        self.with(|request| request.sampling.n_probs = Some(top))
    }

    /// Any other setting of the sampler, under its name in llama.cpp's requests.
    ///
    /// ```
    /// let request = kiln::Request::text("Once").sampler("top_k", 20).sampler("min_p", 0.1);
    /// ```
    pub fn sampler(self, name: &str, value: impl ToString) -> Self {
        self.try_with(|request| (request.sampling.set(name, &value.to_string())).map_err(Error::of))
    }

    /// Makes the answer JSON that fits this schema. A reply has one constraint: the last given.
    pub fn json_schema(self, schema: &str) -> Self {
        self.try_with(|request| {
            request.grammar = Some(Grammar::JsonSchema(parse(schema)?));
            Ok(())
        })
    }

    /// Makes the answer fit a grammar in llama.cpp's GBNF.
    pub fn grammar(self, gbnf: impl Into<String>) -> Self {
        self.with(|request| request.grammar = Some(Grammar::Gbnf(gbnf.into())))
    }

    /// Makes the whole answer match a regular expression.
    pub fn regex(self, pattern: impl Into<String>) -> Self {
        self.with(|request| request.grammar = Some(Grammar::Regex(pattern.into())))
    }

    /// Offers a chat a tool, whose arguments have the JSON schema `parameters`.
    pub fn tool(self, name: &str, description: &str, parameters: &str) -> Self {
        self.with_chat("a tool", |chat| {
            chat.tools.push(Tool {
                name: name.into(),
                description: Some(description.into()),
                parameters: Some(parse(parameters)?),
            });
            Ok(())
        })
    }

    /// Makes a chat's reply call at least one of its tools.
    pub fn require_tool(self) -> Self {
        self.with_chat("a tool", |chat| {
            chat.tool_choice = ToolChoice::Required;
            Ok(())
        })
    }

    /// Whether a chat's model thinks first, if its template has the choice.
    pub fn reasoning(self, thinks: bool) -> Self {
        self.with_chat("reasoning", |chat| {
            chat.arguments
                .insert("enable_thinking".into(), thinks.into());
            Ok(())
        })
    }

    fn new(prompt: Prompt) -> Self {
        Self(Ok(kiln_engine::Request {
            prompt,
            ..kiln_engine::Request::default()
        }))
    }

    /// Keeps the first fault, so that calls can be chained.
    fn try_with(self, change: impl FnOnce(&mut kiln_engine::Request) -> Result<(), Error>) -> Self {
        Self((self.0).and_then(|mut request| change(&mut request).map(|()| request)))
    }

    fn with(mut self, change: impl FnOnce(&mut kiln_engine::Request)) -> Self {
        if let Ok(request) = &mut self.0 {
            change(request);
        }
        self
    }

    fn with_chat(
        self,
        what: &str,
        change: impl FnOnce(&mut Conversation) -> Result<(), Error>,
    ) -> Self {
        self.try_with(|request| match &mut request.prompt {
            Prompt::Chat(chat) => change(chat),
            _ => Err(Error::input(format!(
                "{what} needs a chat; give the prompt as messages"
            ))),
        })
    }

    pub(super) fn checked(self) -> Result<kiln_engine::Request, Error> {
        self.0
    }
}

fn parse(schema: &str) -> Result<Value, Error> {
    serde_json::from_str(schema.trim_start_matches('\u{FEFF}'))
        .map_err(|fault| Error::input(format!("the schema is not JSON: {fault}; correct it")))
}
