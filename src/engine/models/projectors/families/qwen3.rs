//! Qwen3-VL (Bai et al., 2025), whose tower Qwen 3.5 has too. With DeepStack (Meng et al., 2024), some
//! layers have mergers of their own, whose rows are added after the text model's first layers.

use kiln_base::Result;

use super::{Family, qwen25};
use crate::models::blocks::{AxialRope, EncoderLayer};
use crate::models::net::Net;
use crate::models::output::deepstack_input;
use crate::models::projectors::Processor;
use crate::models::projectors::file::ProjectorFile;
use crate::models::projectors::vision::Places;

pub const FAMILY: Family = Family {
    rearrange: qwen25::add_frames,
    lower,
};

const LAYER: EncoderLayer = EncoderLayer {
    rope: Some(AxialRope::ROWS_FIRST),
    ..EncoderLayer::VIT
};

fn lower(net: &mut Net, file: &ProjectorFile) -> Result<Processor> {
    let mut vision = qwen25::vision(net, 64)?;
    let group = vision.merge.pow(2);

    let x = vision.embed(net)?;
    let x = vision.add_places(net, file, x, Places::Interpolated)?;
    let x = net.layers(x, |net, x| {
        let x = net.encoder_layer(x, LAYER)?;
        let names = ["norm", "fc1", "fc2"].map(|it| format!("v.deepstack.{}.{it}", net.layer()));
        if net.has(&names[0]) {
            let h = net.stack_groups(x, group)?;
            let h = net.layer_norm(h, &names[0])?;
            let h = net.gelu_mlp(h, [&names[1], &names[2]])?;
            net.graph
                .declare_output(&deepstack_input(net.graph.outputs().len()), h)?;
        }
        Ok(x)
    })?;
    let x = net.layer_norm(x, "v.post_ln")?;
    let x = net.stack_groups(x, group)?;
    let x = net.gelu_mlp(x, ["mm.0", "mm.2"])?;
    net.give_embeddings(x)?;
    vision.done()
}
