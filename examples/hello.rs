use kiln::{Message, Model, Request};

fn main() -> Result<(), kiln::Error> {
    let model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let request = Request::chat([Message::user("What is the capital of France?")]);
    println!("{}", model.generate(request)?.finish()?.text);
    Ok(())
}
