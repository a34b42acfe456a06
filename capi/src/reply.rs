//! What can be read from a finished reply.

use std::ffi::c_char;

use kiln::{Logprobs, Message};

use crate::arguments::{fill, free, given, put};
use crate::status::{CallError, CallResult, Status, guarded};

/// A finished reply, from kiln_generate_reply.
pub struct ReplyHandle {
    pub(crate) message: Message,
    tokens: Vec<u32>,
    logprobs: Vec<Logprobs>,
    /// The id, name and arguments of each call. Each ends with a NUL.
    tool_calls: Vec<[String; 3]>,
}

impl ReplyHandle {
    /// The reply to a request that was cancelled before it started.
    pub(crate) fn empty() -> Self {
        Self {
            message: Message::assistant(""),
            tokens: Vec::new(),
            logprobs: Vec::new(),
            tool_calls: Vec::new(),
        }
    }

    pub(crate) fn new(mut reply: kiln::Reply) -> Self {
        let strings = |call: &kiln::ToolCall| {
            [&call.id, &call.name, &call.arguments].map(|text| format!("{text}\0"))
        };
        Self {
            tokens: std::mem::take(&mut reply.tokens),
            logprobs: std::mem::take(&mut reply.logprobs),
            tool_calls: reply.tool_calls.iter().map(strings).collect(),
            message: reply.into(),
        }
    }
}

fn item<'a, T>(what: &str, items: &'a [T], index: usize) -> CallResult<&'a T> {
    items.get(index).ok_or_else(|| {
        let count = items.len();
        CallError::input(format!(
            "index cannot be {index}; keep it below the reply's number of {what}, which is {count}"
        ))
    })
}

/// The tokens that were generated, without the one that ends a turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_reply_tokens(
    reply: Option<&ReplyHandle>,
    tokens: *mut u32,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe { fill(&given("reply", reply)?.tokens, tokens, capacity, length) })
}

/// The natural logarithm of the model's own probability for each token, before the sampler or a
/// constraint changes it. There are none unless the request set `logprobs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_reply_logprobs(
    reply: Option<&ReplyHandle>,
    logprobs: *mut f32,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let positions = given("reply", reply)?.logprobs.iter();
        let chosen: Vec<_> = positions.map(|position| position.logprob).collect();
        fill(&chosen, logprobs, capacity, length)
    })
}

/// The likeliest tokens at position `index` of the reply and their log-probabilities, likeliest
/// first. Each of the two buffers has room for `capacity` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_reply_top_logprobs(
    reply: Option<&ReplyHandle>,
    index: usize,
    tokens: *mut u32,
    logprobs: *mut f32,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let position = item("log-probabilities", &given("reply", reply)?.logprobs, index)?;
        let (ids, values): (Vec<_>, Vec<_>) = position.top.iter().copied().unzip();
        fill(&ids, tokens, capacity, length)?;
        fill(&values, logprobs, capacity, length)
    })
}

/// How many tool calls the reply makes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_reply_tool_call_count(
    reply: Option<&ReplyHandle>,
    count: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe { put("count", count, given("reply", reply)?.tool_calls.len()) })
}

/// One tool call. `arguments` is a JSON object, unless the reply was cut off inside it.
/// The strings are valid until the reply is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_reply_tool_call(
    reply: Option<&ReplyHandle>,
    index: usize,
    id: *mut *const c_char,
    name: *mut *const c_char,
    arguments: *mut *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let call = item("tool calls", &given("reply", reply)?.tool_calls, index)?;
        put("id", id, call[0].as_ptr().cast())?;
        put("name", name, call[1].as_ptr().cast())?;
        put("arguments", arguments, call[2].as_ptr().cast())
    })
}

/// Frees a reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_reply_free(reply: *mut ReplyHandle) {
    // SAFETY: the contract of the header.
    unsafe { free(reply) }
}
