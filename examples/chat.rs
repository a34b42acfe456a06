//! A conversation whose replies are printed as they come: `cargo run --example chat -- MODEL`

use std::io::{self, Write};

use kiln::{Event, Message, Model, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args_os().nth(1).ok_or("give a model")?;
    let model = Model::builder(name)
        .on_notice(|text| eprintln!("{text}"))
        .load()?;
    let mut messages = Vec::new();
    for line in io::stdin().lines() {
        messages.push(Message::user(line?));
        // The earlier turns are still in the cache, so only the new one is computed.
        let mut stream = model.generate(Request::chat(messages.clone()))?;
        for event in &mut stream {
            if let Event::Text(text) = event? {
                print!("{text}");
                io::stdout().flush()?;
            }
        }
        println!();
        messages.push(stream.finish()?.into());
    }
    Ok(())
}
