//! A reply with tool calls, in each family's format. It has to read the same however it is cut.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use kiln_base::Result;
use kiln_text::samples::{FAMILIES, calling, family, question, turn_with_call};
use kiln_text::{Conversation, EncodeOptions, Ending, Message, Reply, Tokenizer, fixtures};
use serde_json::json;

use super::Reached;

/// A family's markers are control tokens, or else text.
const READERS: usize = 2 * FAMILIES.len();

struct CallParser {
    tokenizer: Arc<Tokenizer>,
    reply: Reply,
    /// The token of each byte.
    bytes: Vec<u32>,
    /// What the model would write for two calls.
    example: String,
}

pub fn run(settings: u8, text: &[u8], reached: &mut Reached) -> Result<()> {
    let reader = CallParser::chosen_by(settings);
    let options = EncodeOptions {
        add_special: false,
        parse_special: true,
    };
    let tokens = reader.tokenizer.encode(text, options)?;
    let whole = reader.read(&tokens);
    let mut rng = fastrand::Rng::with_seed(settings.into());
    assert_eq!(reader.read(&reader.cut(&tokens, || true)), whole);
    assert_eq!(reader.read(&reader.cut(&tokens, || rng.bool())), whole);
    *reached = match whole.tool_calls[..] {
        [] => Reached::Parsed,
        _ => Reached::Used,
    };
    Ok(())
}

impl CallParser {
    fn chosen_by(settings: u8) -> &'static Self {
        static ALL: [OnceLock<CallParser>; READERS] = [const { OnceLock::new() }; READERS];
        let index = usize::from(settings) % READERS;
        ALL[index].get_or_init(|| Self::new(index))
    }

    fn new(index: usize) -> Self {
        let (markers, source) = FAMILIES[index / 2];
        let tokenizer = Arc::new(match index % 2 {
            0 => fixtures::with_control(&Vec::from_iter(markers.split(' '))),
            _ => fixtures::with_added(&[]),
        });
        let template = family(source);
        let prepare = |chat: &Conversation| template.prepare(&tokenizer, chat).expect("a sample");
        let arguments = json!({
            "city": "Zürich 🦀 \"}\\\n", "days": 3, "code": null, "live": true,
            "stops": [{"at": "a,b: {"}, {}],
        });
        let mut answered = question();
        answered.messages.push(calling(&arguments));
        answered.ending = Ending::Closed;
        let text = prepare(&answered).text;
        let token = |byte| tokenizer.encode_fragment(&[byte]).expect("a token")[0];
        Self {
            reply: prepare(&question()).reply,
            bytes: (0..=u8::MAX).map(token).collect(),
            example: turn_with_call(&text, "get_weather").into(),
            tokenizer,
        }
    }

    /// Spells out the tokens that `is_cut` picks, byte by byte.
    fn cut(&self, tokens: &[u32], mut is_cut: impl FnMut() -> bool) -> Vec<u32> {
        let pieces = |&token: &u32| match !self.tokenizer.is_control(token) && is_cut() {
            true => (self.tokenizer.token_bytes(token).into_iter())
                .map(|byte| self.bytes[usize::from(byte)])
                .collect(),
            false => vec![token],
        };
        tokens.iter().flat_map(pieces).collect()
    }

    fn read(&self, tokens: &[u32]) -> Message {
        let (mut reply, mut message) = (self.reply.clone(), Message::default());
        let mut events = Vec::from_iter(tokens.iter().flat_map(|&token| reply.push(token)));
        events.extend(reply.finish());
        events.iter().for_each(|event| message.absorb(event));
        assert_eq!(reply.calls(), message.tool_calls.len());
        // They are random.
        (message.tool_calls.iter_mut()).for_each(|call| call.id.clear());
        message
    }
}

pub fn seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let seed = |settings| {
        (
            settings,
            CallParser::chosen_by(settings).example.clone().into(),
        )
    };
    (0..READERS as u8).map(seed).collect()
}
