//! Prints the public items of a crate, given rustdoc's JSON of it.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args_os().nth(1).ok_or("give rustdoc's JSON")?;
    let builder = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true);
    print!("{}", builder.build()?);
    Ok(())
}
