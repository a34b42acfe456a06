//! Building a request, and generating its reply.

use std::ffi::{c_char, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use kiln::{Canceller, Event, Message, Stream};

use crate::arguments::{array, create, free, given, parsed, put, text};
use crate::model::ModelHandle;
use crate::reply::ReplyHandle;
use crate::status::{CallError, CallResult, Status, guarded};

/// A prompt, and how to answer it. It can be used again, and a chat can grow in between.
/// Any threads may use and change it at once.
#[derive(Default)]
pub struct RequestHandle(Mutex<RequestState>);

#[derive(Default)]
struct RequestState {
    /// The text to continue, or `None` for a chat.
    text: Option<String>,
    messages: Vec<Message>,
    tools: Vec<OfferedTool>,
    settings: Vec<(String, String)>,
    /// Stays set until the next change, so that a reply which is about to start is cancelled too.
    is_cancelled: bool,
    running: Vec<Weak<RunningReply>>,
}

struct OfferedTool {
    name: String,
    description: String,
    parameters: String,
}

/// How far a reply got while its pieces were passed to the callback.
enum Streamed {
    NotStarted,
    Interrupted(Stream),
    Ended(Stream),
}

/// A reply that is being written.
struct RunningReply {
    canceller: Canceller,
    /// Keeps the pieces that are still unread from reaching the callback.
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
pub enum FinishCode {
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

impl RequestState {
    fn add(&mut self, role: &str, content: &str) -> CallResult {
        self.push(match role {
            "system" => Message::system(content),
            "user" => Message::user(content),
            "assistant" => Message::assistant(content),
            _ => {
                let fault = "the role is unknown; use system, user or assistant";
                return Err(CallError::input(fault.into()));
            }
        })
    }

    fn push(&mut self, message: Message) -> CallResult {
        self.change_chat("messages")?;
        self.messages.push(message);
        Ok(())
    }

    fn attach(&mut self, change: impl FnOnce(Message) -> Message) -> CallResult {
        self.change_chat("pictures or sounds")?;
        let fault = || CallError::input("the chat has no message yet; add one first".into());
        let last = self.messages.pop().ok_or_else(fault)?;
        self.push(change(last))
    }

    fn offer(&mut self, tool: OfferedTool) -> CallResult {
        self.change_chat("tools")?;
        self.tools.retain(|earlier| earlier.name != tool.name);
        self.tools.push(tool);
        Ok(())
    }

    /// Refuses to add `what` to a text. Like every change, adding to a chat ends a cancellation.
    fn change_chat(&mut self, what: &str) -> CallResult {
        if self.text.is_some() {
            let fault = format!("a text has no {what}; use kiln_request_chat");
            return Err(CallError::input(fault));
        }
        self.is_cancelled = false;
        Ok(())
    }

    fn set(&mut self, name: &str, value: &str) {
        self.is_cancelled = false;
        self.settings
            .retain(|(earlier, _)| name == "stop" || earlier != name);
        self.settings.push((name.into(), value.into()));
    }

    fn build(&self) -> CallResult<kiln::Request> {
        let prompt = match &self.text {
            Some(text) => kiln::Request::text(text),
            None => kiln::Request::chat(self.messages.clone()),
        };
        let prompt = self.tools.iter().fold(prompt, |request, tool| {
            request.tool(&tool.name, &tool.description, &tool.parameters)
        });
        (self.settings.iter()).try_fold(prompt, |request, (name, value)| {
            Ok(match name.as_str() {
                "max_tokens" => request.max_tokens(parsed(name, value, "a whole number")?),
                "reasoning" => request.reasoning(parsed(name, value, "true or false")?),
                "logprobs" => request.logprobs(parsed(name, value, "a whole number")?),
                "require_tool" => match parsed(name, value, "true or false")? {
                    true => request.require_tool(),
                    false => request,
                },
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

impl RequestHandle {
    fn state(&self) -> MutexGuard<'_, RequestState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stream(
        &self,
        model: &ModelHandle,
        mut each: impl FnMut(Piece, String) -> bool,
    ) -> CallResult<Streamed> {
        let mut state = self.state();
        if state.is_cancelled {
            return Ok(Streamed::NotStarted);
        }
        let mut stream = model.0.generate(state.build()?)?;
        let reply = Arc::new(RunningReply {
            canceller: stream.canceller(),
            is_cancelled: AtomicBool::new(false),
        });
        state.running.retain(|other| other.strong_count() > 0);
        state.running.push(Arc::downgrade(&reply));
        drop(state);

        while let Some(event) = stream.next() {
            let goes_on = match event? {
                Event::Text(text) => each(Piece::Text, text),
                Event::Reasoning(text) => each(Piece::Reasoning, text),
                _ => true,
            };
            if !goes_on || reply.is_cancelled.load(Relaxed) {
                reply.canceller.cancel();
                return Ok(Streamed::Interrupted(stream));
            }
        }
        Ok(Streamed::Ended(stream))
    }
}

impl FinishCode {
    fn of(finish: kiln::Finish) -> Self {
        match finish {
            kiln::Finish::Complete => Self::Complete,
            kiln::Finish::Stop => Self::Stop,
            kiln::Finish::MaxTokens => Self::MaxTokens,
            kiln::Finish::ContextFull => Self::ContextFull,
            _ => Self::Cancelled,
        }
    }
}

/// Checks the arguments that both ways to generate share, and passes each piece to the callback.
/// It sets `finish` to cancelled, which the caller corrects if the reply ended by itself.
///
/// # Safety
/// The contract of the header.
unsafe fn generate(
    model: Option<&ModelHandle>,
    request: Option<&RequestHandle>,
    callback: Callback,
    user: *mut c_void,
    finish: *mut FinishCode,
) -> CallResult<Streamed> {
    let (model, callback) = (given("model", model)?, given("callback", callback)?);
    // SAFETY: the caller's promise.
    unsafe { put("finish", finish, FinishCode::Cancelled) }?;
    given("request", request)?.stream(model, |piece, text| {
        let text = text + "\0";
        // SAFETY: the caller's promise, and the text outlives the call.
        unsafe { callback(user, piece, text.as_ptr().cast(), text.len() - 1) }
    })
}

/// A conversation with no messages yet, for the model's chat template.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_chat(request: *mut *mut RequestHandle) -> Status {
    // SAFETY: the contract of the header.
    unsafe { create("request", request, || Ok(RequestHandle::default())) }
}

/// A text to continue as it is. It may spell control tokens, so put users' words into a chat.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_text(
    prompt: *const c_char,
    request: *mut *mut RequestHandle,
) -> Status {
    // SAFETY: the contract of the header.
    unsafe {
        create("request", request, || {
            Ok(RequestHandle(Mutex::new(RequestState {
                text: Some(text("prompt", prompt)?.into()),
                ..RequestState::default()
            })))
        })
    }
}

/// Appends a message to a chat. The role is system, user or assistant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_add(
    request: *mut RequestHandle,
    role: *const c_char,
    content: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        given("request", request.as_ref())?
            .state()
            .add(text("role", role)?, text("content", content)?)
    })
}

/// Attaches a picture to a chat's last message, before its text: the `length` bytes of a JPEG, PNG,
/// WebP, GIF or BMP file. Generating reports a bad file, or a model that cannot see.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_add_image(
    request: *mut RequestHandle,
    file: *const c_void,
    length: usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let file = array("file", file.cast::<u8>(), length)?;
        given("request", request.as_ref())?
            .state()
            .attach(|message| message.image(file))
    })
}

/// The same for a sound: a WAV, MP3, FLAC or Ogg Vorbis file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_add_audio(
    request: *mut RequestHandle,
    file: *const c_void,
    length: usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let file = array("file", file.cast::<u8>(), length)?;
        given("request", request.as_ref())?
            .state()
            .attach(|message| message.audio(file))
    })
}

/// Appends a reply to a chat as the assistant's turn, with its reasoning and its tool calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_add_reply(
    request: *mut RequestHandle,
    reply: Option<&ReplyHandle>,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let message = given("reply", reply)?.message.clone();
        given("request", request.as_ref())?.state().push(message)
    })
}

/// Appends the result of the tool call with this id to a chat.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_add_tool_result(
    request: *mut RequestHandle,
    call_id: *const c_char,
    result: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let message = Message::tool(text("call_id", call_id)?, text("result", result)?);
        given("request", request.as_ref())?.state().push(message)
    })
}

/// Offers a chat a tool, in place of any earlier one of this name. `parameters` is the JSON schema
/// of its arguments; generating reports a wrong one. Use kiln_generate_reply to get the calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_add_tool(
    request: *mut RequestHandle,
    name: *const c_char,
    description: *const c_char,
    parameters: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let tool = OfferedTool {
            name: text("name", name)?.into(),
            description: text("description", description)?.into(),
            parameters: text("parameters", parameters)?.into(),
        };
        given("request", request.as_ref())?.state().offer(tool)
    })
}

/// Sets how it is answered. kiln_generate reports a wrong name or value.
///
///   max_tokens                    by default, to the end of the turn or of the context
///   stop                          a text that ends the reply; each call adds one
///   json_schema, grammar, regex   what the answer must fit; a grammar is GBNF
///   reasoning                     true or false, if the chat template has the choice
///   require_tool                  true makes a chat's reply call at least one of its tools
///   logprobs                      keeps log-probabilities, with this many of the likeliest tokens
///   temperature, seed, top_k...   the sampler's settings, named as in llama.cpp's requests
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_set(
    request: *mut RequestHandle,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        given("request", request.as_ref())?
            .state()
            .set(text("name", name)?, text("value", value)?);
        Ok(())
    })
}

/// Ends the replies to this request: those being written, and any that starts before something
/// is next added to it or set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_cancel(request: Option<&RequestHandle>) -> Status {
    guarded(|| {
        given("request", request)?.state().cancel();
        Ok(())
    })
}

/// Frees a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_request_free(request: *mut RequestHandle) {
    // SAFETY: the contract of the header.
    unsafe { free(request) }
}

/// Writes a reply, and passes each piece to `callback`, on this thread and with `user`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_generate(
    model: Option<&ModelHandle>,
    request: Option<&RequestHandle>,
    callback: Callback,
    user: *mut c_void,
    finish: *mut FinishCode,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        match generate(model, request, callback, user, finish)? {
            Streamed::Ended(stream) => {
                put("finish", finish, FinishCode::of(stream.finish()?.finish))
            }
            Streamed::NotStarted | Streamed::Interrupted(_) => Ok(()),
        }
    })
}

/// Does what kiln_generate does, and keeps the reply, for its tokens, log-probabilities and tool
/// calls. A cancelled reply holds what had been generated, which may be more than `callback` got.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_generate_reply(
    model: Option<&ModelHandle>,
    request: Option<&RequestHandle>,
    callback: Callback,
    user: *mut c_void,
    finish: *mut FinishCode,
    reply: *mut *mut ReplyHandle,
) -> Status {
    // SAFETY: the contract of the header.
    unsafe {
        create("reply", reply, || {
            Ok(match generate(model, request, callback, user, finish)? {
                Streamed::NotStarted => ReplyHandle::empty(),
                Streamed::Interrupted(stream) => ReplyHandle::new(stream.finish()?),
                Streamed::Ended(stream) => {
                    let whole = stream.finish()?;
                    put("finish", finish, FinishCode::of(whole.finish))?;
                    ReplyHandle::new(whole)
                }
            })
        })
    }
}
