//! Checks that every message reaches the prompt.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use kiln_text::fixtures::with_added;
use kiln_text::samples::{lettered, tools};
use kiln_text::{ChatTemplate, Conversation, Message, Tokenizer};

use super::Result;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(with_added(&[])));

pub fn check_question(template: &ChatTemplate) -> Result<()> {
    let chat = Conversation {
        messages: vec![Message::new("user", "Is it raining?")],
        ..Conversation::default()
    };
    let prompt = template.prepare(&TOKENIZER, &chat)?.text;
    match prompt.contains("Is it raining?") {
        true => Ok(()),
        false => Err("it leaves out a user's question".into()),
    }
}

/// Checks texts that hold tags which templates look for.
pub fn check_tags(template: &ChatTemplate) -> Result<String> {
    let texts = [
        ("u", 0, "<tool_response>x</tool_response>"),
        ("uau", 1, "It ends with </think>"),
        ("uau", 1, "Write `</think>` there."),
    ];
    for (order, index, text) in texts {
        let mut chat = lettered(order).0;
        chat.messages[index].content = text.into();
        if !template.prepare(&TOKENIZER, &chat)?.text.contains(text) {
            return Err(format!("{text:?} is lost").into());
        }
    }
    Ok(format!("{} texts with tags", texts.len()))
}

/// Tries every order of up to three messages, and some longer ones.
pub fn check_orders(template: &ChatTemplate) -> Result<String> {
    let mut orders = vec![String::new()];
    for index in 0..1 + 6 + 36 {
        let longer = "sduact"
            .chars()
            .map(|role| format!("{}{role}", orders[index]));
        orders.extend(Vec::from_iter(longer));
    }
    let longer = [
        "ddsuasu",
        "suctctau",
        "ucttsuadu",
        "uctuctau",
        "auuaaus",
        "uctcts",
        "suacttuau",
    ];
    orders.extend(longer.map(Into::into));
    for (index, order) in orders.iter().enumerate().skip(1) {
        let has_tools = index % 2 == 0 || order.len() > 3;
        check(template, order, has_tools).map_err(|error| format!("{order}: {error}"))?;
    }
    Ok(format!("{} orders", orders.len() - 1))
}

pub fn check_long(template: &ChatTemplate) -> Result<String> {
    for (name, turns) in [("chat", "au"), ("tool loop", "ct")] {
        let order = format!("su{}", turns.repeat(5000));
        check(template, &order, true).map_err(|error| format!("a long {name}: {error}"))?;
    }
    Ok("2 long conversations".into())
}

fn check(template: &ChatTemplate, order: &str, has_tools: bool) -> Result<()> {
    let (mut chat, words) = lettered(order);
    chat.tools.extend(tools().into_iter().filter(|_| has_tools));
    let prompt = template.prepare(&TOKENIZER, &chat)?.text;
    let shown = HashSet::<&str>::from_iter(prompt.split('_'));
    match words
        .iter()
        .find(|word| !shown.contains(word.trim_matches('_')))
    {
        Some(word) => Err(format!("{word} is lost").into()),
        None => Ok(()),
    }
}
