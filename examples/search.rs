//! Compares sentences with a question by embeddings: `cargo run --example search`

const TEXTS: [&str; 3] = [
    "Clay is fired at over a thousand degrees.",
    "The train leaves at noon.",
    "Cats sleep for most of the day.",
];

fn main() -> Result<(), kiln::Error> {
    let model = kiln::Model::open("sentence-transformers/all-MiniLM-L6-v2")?;
    let question = &model.embed(["How hot does a pottery oven get?"])?[0];
    for (text, vector) in TEXTS.iter().zip(model.embed(TEXTS)?) {
        let cosine: f32 = question.iter().zip(vector).map(|(a, b)| a * b).sum();
        println!("{cosine:6.3}  {text}");
    }
    Ok(())
}
