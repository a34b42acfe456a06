//! Turns sentences into JSON, all at once: `cargo run --example extract -- MODEL`

use kiln::{Message, Model, Request};

const SCHEMA: &str = r#"{
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}, "year": {"type": "integer", "maximum": 2100}},
    "required": ["city", "year"],
    "additionalProperties": false
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open(std::env::args_os().nth(1).ok_or("give a model")?)?;
    let ask = |sentence| {
        let prompt = format!("Give the city and the year as JSON: {sentence}");
        let request = Request::chat([Message::user(prompt)]).json_schema(SCHEMA);
        model.generate(request.temperature(0.0).max_tokens(64))
    };
    // Both start before either is read, so they are computed together.
    let streams = [
        ask("The Eiffel Tower opened in Paris in 1889.")?,
        ask("Tokyo held the Olympic Games in 1964.")?,
    ];
    for stream in streams {
        println!("{}", stream.finish()?.text);
    }
    Ok(())
}
