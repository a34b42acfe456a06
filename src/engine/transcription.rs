//! Asks a model to write down what is said, in the format that its makers trained it with.

use std::sync::Mutex;

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Result, lock, quoted};
use kiln_media::{MAX_SECONDS, SAMPLE_RATE, Sound};
use kiln_text::{Attachment, Conversation, Message, Part};

use crate::models::projectors::Transcription;
use crate::{Engine, Prompt, Refusal};

/// The ISO 639 codes and the names of the languages that Qwen3-ASR knows, from transformers.
const LANGUAGES: &str = "ar:Arabic cs:Czech da:Danish de:German el:Greek en:English es:Spanish \
    fa:Persian fi:Finnish fil:Filipino fr:French hi:Hindi hu:Hungarian id:Indonesian it:Italian \
    ja:Japanese ko:Korean mk:Macedonian ms:Malay nl:Dutch pl:Polish pt:Portuguese ro:Romanian \
    ru:Russian sv:Swedish th:Thai tr:Turkish vi:Vietnamese yue:Cantonese zh:Chinese";

/// Qwen3-ASR's answer begins with the language's name between these.
const HEADER: [&str; 2] = ["language ", "<asr_text>"];
/// An answer that has not closed its header after this many bytes has none.
const MAX_HEADER_BYTES: usize = 64;

pub struct TranscriptionRequest {
    pub sound: Media,
    /// A code such as `en` or `pt-BR`, or a name in English. Without it the model decides.
    pub language: Option<String>,
    /// Words or earlier text that help the model with names and spellings. It may be empty.
    pub hint: String,
}

/// Takes the transcript out of a model's answer as that arrives, without the space around it.
#[derive(Default)]
pub struct Transcript {
    pub text: String,
    /// The name of the language, if that was given or the model has said it.
    pub language: Option<String>,
    expects_header: bool,
    /// What may yet turn out to be the header, or the space at the end.
    held: String,
}

struct Language {
    code: String,
    name: Option<&'static str>,
}

impl Language {
    fn parse(given: &str) -> Result<Self, Refusal> {
        let code = given.split(['-', '_']).next().unwrap_or_default();
        let code = code.to_ascii_lowercase();
        let mut known = LANGUAGES.split(' ').filter_map(|it| it.split_once(':'));
        let is_code = matches!(code.len(), 2 | 3) && code.bytes().all(|it| it.is_ascii_lowercase());
        match known.find(|&(own, name)| own == code || name.eq_ignore_ascii_case(given)) {
            Some((code, name)) => Ok(Self {
                code: code.into(),
                name: Some(name),
            }),
            None if is_code => Ok(Self { code, name: None }),
            None => Err(unknown_language(given)),
        }
    }
}

fn unknown_language(given: &str) -> Refusal {
    let given = quoted(given);
    let fault = format!("the model does not know {given}; give a code such as en, or leave it out");
    Refusal::invalid("language", fault)
}

impl TranscriptionRequest {
    /// Returns the prompt, and the reader of its answer.
    pub fn prepare(self, engine: &Engine) -> Result<(Prompt, Transcript), Refusal> {
        let tower = engine.tower(MediaKind::Audio);
        let style = tower.map_err(Refusal::Unsupported)?.transcription();
        self.in_style(style.unwrap_or(Transcription::Chat))
    }

    fn in_style(self, style: Transcription) -> Result<(Prompt, Transcript), Refusal> {
        let Self { sound, hint, .. } = self;
        let language = self.language.as_deref().map(Language::parse).transpose()?;
        let name = (language.as_ref()).map(|it| it.name.unwrap_or(&it.code));
        let transcript = Transcript {
            language: name.map(Into::into),
            expects_header: style == Transcription::Qwen && language.is_none(),
            ..Transcript::default()
        };
        let markup = |text: &str| Part::Markup(text.into());
        let prompt = match style {
            Transcription::Qwen => {
                let header = language.map(|it| match it.name {
                    Some(name) => Ok(HEADER.join(name)),
                    None => Err(unknown_language(&it.code)),
                });
                Prompt::Parts(vec![
                    markup("<|im_start|>system\n"),
                    Part::Text(hint),
                    markup("<|im_end|>\n<|im_start|>user\n"),
                    Part::Media(sound),
                    markup("<|im_end|>\n<|im_start|>assistant\n"),
                    Part::Markup(header.transpose()?.unwrap_or_default()),
                ])
            }
            // Mistral's format has no place for a hint, so it goes where a question about the sound
            // would.
            Transcription::Voxtral => Prompt::Parts(vec![
                markup("[INST]"),
                Part::Media(sound),
                Part::Text(hint),
                markup("[/INST]"),
                Part::Text(language.map_or_else(String::new, |it| format!("lang:{}", it.code))),
                markup("[TRANSCRIBE]"),
            ]),
            Transcription::Chat => Prompt::Chat(in_words(sound, language, &hint)),
        };
        Ok((prompt, transcript))
    }

    /// The length of the sound in seconds, for which it has to be decoded.
    pub fn seconds(&self) -> Result<f64> {
        // A small file may decode to hundreds of megabytes, so files take turns.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = lock(&TURN);
        let samples = Sound::decode(&self.sound.bytes, MAX_SECONDS)?.samples;
        Ok(samples.len() as f64 / SAMPLE_RATE as f64)
    }
}

/// The instruction follows the one that Google gives for Gemma.
fn in_words(media: Media, language: Option<Language>, hint: &str) -> Conversation {
    let language = language.map_or("its original language".into(), |it| match it.name {
        Some(name) => format!("{name} into {name} text"),
        None => format!("the language whose ISO 639 code is {}", it.code),
    });
    let mut text = format!(
        "Transcribe the following speech segment in {language}. Only output the transcription, \
         with no newlines."
    );
    if !hint.is_empty() {
        text += &format!(" This context may help with names and spellings: {hint}");
    }
    let at = text.len();
    Conversation {
        messages: vec![Message {
            media: vec![Attachment { at, media }],
            ..Message::new("user", text)
        }],
        arguments: [("enable_thinking".into(), false.into())]
            .into_iter()
            .collect(),
        is_complete: true,
        ..Conversation::default()
    }
}

impl Transcript {
    /// Takes the next piece of the answer, and returns what that adds to the transcript.
    pub fn push(&mut self, piece: &str) -> &str {
        self.held += piece;
        if self.expects_header {
            let ([open, close], held) = (HEADER, self.held.trim_start());
            let may_be_header = held.starts_with(open) || open.starts_with(held);
            match held.split_once(close) {
                Some((header, text)) => {
                    let name = header.strip_prefix(open).map(str::trim);
                    // The model names no language for silence.
                    self.language = name.filter(|&name| name != "None").map(Into::into);
                    self.held = text.into();
                }
                None if may_be_header && held.len() < MAX_HEADER_BYTES => return "",
                None => {}
            }
        }
        self.flush()
    }

    /// Returns what was held back as a possible header. The end of the answer needs this.
    pub fn flush(&mut self) -> &str {
        self.expects_header = false;
        let (start, held) = (self.text.len(), std::mem::take(&mut self.held));
        let held = if start == 0 { held.trim_start() } else { &held };
        let (words, space) = held.split_at(held.trim_end().len());
        self.text += words;
        self.held = space.into();
        &self.text[start..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepare(style: Transcription, language: Option<&str>) -> (String, Transcript) {
        let request = TranscriptionRequest {
            sound: Media::new(MediaKind::Audio, []),
            language: language.map(Into::into),
            hint: String::new(),
        };
        let (Prompt::Parts(parts), transcript) = request.in_style(style).unwrap() else {
            panic!("it is a chat");
        };
        let text = parts.iter().map(|part| match part {
            Part::Markup(text) | Part::Text(text) => text,
            Part::Media(_) => "~",
        });
        (text.collect(), transcript)
    }

    #[test]
    fn a_language_is_given_as_each_maker_does() {
        let (qwen, _) = prepare(Transcription::Qwen, Some("pt-BR"));
        assert!(
            qwen.ends_with("~<|im_end|>\n<|im_start|>assistant\nlanguage Portuguese<asr_text>")
        );
        let (voxtral, _) = prepare(Transcription::Voxtral, Some("german"));
        assert_eq!(voxtral, "[INST]~[/INST]lang:de[TRANSCRIBE]");
    }

    #[test]
    fn qwens_header_is_no_part_of_the_transcript_however_it_is_cut() {
        for (answer, language, text) in [
            (
                "language French<asr_text> Où ? Là.\n",
                Some("French"),
                "Où ? Là.",
            ),
            ("language None<asr_text>", None, ""),
            ("language is hard", None, "language is hard"),
            (" No header", None, "No header"),
        ] {
            for cut in (0..answer.len()).filter(|&at| answer.is_char_boundary(at)) {
                let (_, mut transcript) = prepare(Transcription::Qwen, None);
                let mut streamed = transcript.push(&answer[..cut]).to_owned();
                streamed += transcript.push(&answer[cut..]);
                streamed += transcript.flush();
                assert_eq!((&*streamed, &*transcript.text), (text, text));
                assert_eq!(transcript.language.as_deref(), language);
            }
        }
    }
}
