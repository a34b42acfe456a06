//! Requests, and the replies to them.

use std::ffi::{c_char, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use kiln::{Canceller, Event, Message};

use crate::arguments::{create, free, given, parsed, put, text};
use crate::model::Model;
use crate::status::{Failure, Outcome, Status, guarded};

/// A prompt, and how to answer it. It can be used again, and a chat can grow in between.
/// Any threads may use and change it at once.
#[derive(Default)]
pub struct Request(Mutex<Content>);

#[derive(Default)]
struct Content {
    /// Without it, this is a chat.
    text: Option<String>,
    messages: Vec<Message>,
    settings: Vec<(String, String)>,
    /// Until the next change, so that a reply which is just about to start is cancelled too.
    is_cancelled: bool,
    running: Vec<Weak<Running>>,
}

/// A reply that is being written.
struct Running {
    canceller: Canceller,
    /// The callback is not to get the pieces that were written before.
    is_cancelled: AtomicBool,
}

/// What a piece of a reply is part of.
#[repr(C)]
pub enum Piece {
    Text = 0,
    /// What a reasoning model thinks before it answers.
    Reasoning = 1,
}

/// Why a reply ended. Only a complete one is sure to fit its constraint.
#[repr(C)]
pub enum Finish {
    Complete = 0,
    /// It wrote a stop text.
    Stop = 1,
    MaxTokens = 2,
    ContextFull = 3,
    Cancelled = 4,
}

/// Receives a token's text, or more where some had to be held back: `length` bytes of whole
/// characters and then a NUL, valid during the call. Returning false cancels the reply.
/// It must not throw or jump out.
pub type Callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        piece: Piece,
        text: *const c_char,
        length: usize,
    ) -> bool,
>;

impl Content {
    fn add(&mut self, role: &str, content: &str) -> Outcome {
        let fault = |message: &str| Err(Failure::input(message.into()));
        self.messages.push(match role {
            _ if self.text.is_some() => {
                return fault("a text has no messages; use kiln_request_chat");
            }
            "system" => Message::system(content),
            "user" => Message::user(content),
            "assistant" => Message::assistant(content),
            _ => return fault("the role is unknown; use system, user or assistant"),
        });
        self.is_cancelled = false;
        Ok(())
    }

    fn set(&mut self, name: &str, value: &str) {
        self.is_cancelled = false;
        self.settings
            .retain(|(earlier, _)| name == "stop" || earlier != name);
        self.settings.push((name.into(), value.into()));
    }

    fn build(&self) -> Outcome<kiln::Request> {
        let prompt = match &self.text {
            Some(text) => kiln::Request::text(text),
            None => kiln::Request::chat(self.messages.clone()),
        };
        (self.settings.iter()).try_fold(prompt, |request, (name, value)| {
            Ok(match name.as_str() {
                "max_tokens" => request.max_tokens(parsed(name, value, "a whole number")?),
                "reasoning" => request.reasoning(parsed(name, value, "true or false")?),
                "stop" => request.stop(value),
                "json_schema" => request.json_schema(value),
                "grammar" => request.grammar(value),
                "regex" => request.regex(value),
                _ => request.sampler(name, value),
            })
        })
    }

    fn cancel(&mut self) {
        self.is_cancelled = true;
        for reply in self.running.drain(..).filter_map(|reply| reply.upgrade()) {
            reply.is_cancelled.store(true, Relaxed);
            reply.canceller.cancel();
        }
    }
}

impl Request {
    fn content(&self) -> MutexGuard<'_, Content> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer(
        &self,
        model: &Model,
        mut each: impl FnMut(Piece, String) -> bool,
    ) -> Outcome<Finish> {
        let mut content = self.content();
        if content.is_cancelled {
            return Ok(Finish::Cancelled);
        }
        let mut stream = model.0.generate(content.build()?)?;
        let reply = Arc::new(Running {
            canceller: stream.canceller(),
            is_cancelled: AtomicBool::new(false),
        });
        content.running.retain(|other| other.strong_count() > 0);
        content.running.push(Arc::downgrade(&reply));
        drop(content);

        for event in &mut stream {
            let goes_on = match event? {
                Event::Text(text) => each(Piece::Text, text),
                Event::Reasoning(text) => each(Piece::Reasoning, text),
                _ => true,
            };
            if !goes_on || reply.is_cancelled.load(Relaxed) {
                return Ok(Finish::Cancelled);
            }
        }
        Ok(match stream.finish()?.finish {
            kiln::Finish::Complete => Finish::Complete,
            kiln::Finish::Stop => Finish::Stop,
            kiln::Finish::MaxTokens => Finish::MaxTokens,
            kiln::Finish::ContextFull => Finish::ContextFull,
            _ => Finish::Cancelled,
        })
    }
}

/// A conversation with no messages yet, for the model's chat template.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_chat(request: *mut *mut Request) -> Status {
    // SAFETY: the contract of the header.
    unsafe { create("request", request, || Ok(Request::default())) }
}

/// A text to continue as it is. It may spell control tokens, so put users' words into a chat.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_text(
    prompt: *const c_char,
    request: *mut *mut Request,
) -> Status {
    // SAFETY: the contract of the header.
    unsafe {
        create("request", request, || {
            Ok(Request(Mutex::new(Content {
                text: Some(text("prompt", prompt)?.into()),
                ..Content::default()
            })))
        })
    }
}

/// Appends a message to a chat. The role is system, user or assistant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_add(
    request: *mut Request,
    role: *const c_char,
    content: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        given("request", request.as_ref())?
            .content()
            .add(text("role", role)?, text("content", content)?)
    })
}

/// Sets how it is answered. kiln_generate reports a wrong name or value.
///
///   max_tokens                    by default, to the end of the turn or of the context
///   stop                          a text that ends the reply; each call adds one
///   json_schema, grammar, regex   what the answer must fit; a grammar is GBNF
///   reasoning                     true or false, if the chat template has the choice
///   temperature, seed, top_k...   the sampler's settings, named as in llama.cpp's requests
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_set(
    request: *mut Request,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        given("request", request.as_ref())?
            .content()
            .set(text("name", name)?, text("value", value)?);
        Ok(())
    })
}

/// Ends the replies to this request: those being written, and any that starts before its next
/// kiln_request_add or kiln_request_set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_cancel(request: Option<&Request>) -> Status {
    guarded(|| {
        given("request", request)?.content().cancel();
        Ok(())
    })
}

/// Frees a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_free(request: *mut Request) {
    // SAFETY: the contract of the header.
    unsafe { free(request) }
}

/// Writes a reply, and passes each piece to `callback`, on this thread and with `user`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_generate(
    model: Option<&Model>,
    request: Option<&Request>,
    callback: Callback,
    user: *mut c_void,
    finish: *mut Finish,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let (model, callback) = (given("model", model)?, given("callback", callback)?);
        put("finish", finish, Finish::Cancelled)?;
        let end = given("request", request)?.answer(model, |piece, text| {
            let text = text + "\0";
            callback(user, piece, text.as_ptr().cast(), text.len() - 1)
        })?;
        put("finish", finish, end)
    })
}
