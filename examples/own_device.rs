//! Shares the wgpu device of a game or a GUI: `cargo run --example own_device -- MODEL`

use kiln::{Message, Model, Request, wgpu};
use pollster::block_on;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args_os().nth(1).ok_or("give a model")?;
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let helpful = wgpu::Features::SUBGROUP | wgpu::Features::SHADER_F16;
    let (device, queue) = block_on(adapter.request_device(&wgpu::DeviceDescriptor {
        required_features: adapter.features() & helpful,
        required_limits: adapter.limits(),
        ..Default::default()
    }))?;

    let model = Model::builder(name)
        .wgpu(&adapter, &device, &queue)
        .context(2048)
        .load()?;
    let request = Request::chat([Message::user("Greet the player.")]).max_tokens(24);
    println!(
        "{}: {}",
        model.device(),
        model.generate(request)?.finish()?.text
    );
    Ok(())
}
