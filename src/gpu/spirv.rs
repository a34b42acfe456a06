//! Translates a kernel to SPIR-V as wgpu would, and mends two faults in what naga 31 writes.
//!
//! - Arrays and structures have explicit layouts even in workgroup and private memory, which Vulkan
//!   forbids (VUID-StandaloneSpirv-None-10684). See <https://github.com/gfx-rs/wgpu/issues/7696>.
//! - A module with cooperative matrices declares Vulkan's memory model, but leaves its accesses to
//!   workgroup memory private, so that its barriers order nothing. See
//!   <https://github.com/gfx-rs/wgpu/issues/8805>.

use std::collections::{HashMap, HashSet};

use naga::back::spv;
use spirv::{Capability, Decoration, MemoryAccess, MemoryModel, MemorySemantics, Op, StorageClass};

pub use crate::native::Dialect;

/// The words of a module's header, and the index of the one that is above every id.
const HEADER_WORDS: usize = 5;
const ID_BOUND: usize = 3;

struct Instruction {
    op: Op,
    operands: Vec<u32>,
}

/// Translates a module, with no runtime checks and no zeroing of workgroup memory.
pub fn translate(source: &str, dialect: Dialect) -> Result<Vec<u32>, String> {
    use Capability::*;
    let mut capabilities = vec![
        Shader,
        Matrix,
        Float16,
        GroupNonUniform,
        GroupNonUniformShuffle,
        GroupNonUniformQuad,
        CooperativeMatrixKHR,
        VulkanMemoryModel,
    ];
    // Without these, naga spells the dot product out.
    if dialect.has_dot_product {
        capabilities.extend([DotProduct, DotProductInput4x8BitPacked]);
    }
    let options = spv::Options {
        lang_version: dialect.version,
        flags: spv::WriterFlags::empty(),
        capabilities: Some(capabilities.into_iter().collect()),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let (module, info) = crate::wgsl::parse(source, naga::valid::Capabilities::all())?;
    let words =
        spv::write_vec(&module, &info, &options, None).map_err(|error| error.to_string())?;
    Ok(mended(&words))
}

fn mended(words: &[u32]) -> Vec<u32> {
    let (mut out, mut module) = (words[..HEADER_WORDS].to_vec(), instructions(words));
    drop_needless_layouts(&mut module);
    let is_vulkan =
        |it: &Instruction| it.op == Op::MemoryModel && it.operands[1] == MemoryModel::Vulkan as u32;
    if module.iter().any(is_vulkan) {
        share_workgroup_memory(&mut module, &mut out[ID_BOUND]);
    }
    for Instruction { op, operands } in module {
        out.push((operands.len() as u32 + 1) << 16 | op as u32);
        out.extend(operands);
    }
    out
}

fn instructions(words: &[u32]) -> Vec<Instruction> {
    let (mut rest, mut all) = (&words[HEADER_WORDS..], Vec::new());
    while let Some(first) = rest.first() {
        let (own, later) = rest.split_at(*first as usize >> 16);
        all.push(Instruction {
            op: Op::from_u32(first & 0xffff).expect("naga writes known instructions"),
            operands: own[1..].to_vec(),
        });
        rest = later;
    }
    all
}

/// Keeps offsets and strides only on the types that are in buffers. Kiln's kernels use none of those
/// aggregates anywhere else.
fn drop_needless_layouts(module: &mut Vec<Instruction>) {
    const BUFFERS: [u32; 2] = [
        StorageClass::Uniform as u32,
        StorageClass::StorageBuffer as u32,
    ];
    const LAYOUT: [Decoration; 4] = [
        Decoration::ArrayStride,
        Decoration::Offset,
        Decoration::MatrixStride,
        Decoration::ColMajor,
    ];
    // A type is declared after its parts.
    let mut in_buffers = HashSet::new();
    for Instruction { op, operands } in module.iter().rev() {
        match (op, &operands[..]) {
            (Op::TypePointer, [_, class, pointee]) if BUFFERS.contains(class) => {
                _ = in_buffers.insert(*pointee)
            }
            (Op::TypeArray | Op::TypeRuntimeArray | Op::TypeStruct, [id, parts @ ..])
                if in_buffers.contains(id) =>
            {
                in_buffers.extend(parts);
            }
            _ => {}
        }
    }
    module.retain(|it| match (it.op, &it.operands[..]) {
        (Op::Decorate, [target, kind, ..]) | (Op::MemberDecorate, [target, _, kind, ..]) => {
            in_buffers.contains(target) || !LAYOUT.iter().any(|&layout| layout as u32 == *kind)
        }
        _ => true,
    });
}

/// Marks accesses to workgroup memory as non-private, and has barriers make them available and
/// visible. Doing the latter at each access would keep drivers from merging neighbouring ones.
fn share_workgroup_memory(module: &mut Vec<Instruction>, next_id: &mut u32) {
    let (mut pointer_types, mut pointers) = (HashSet::new(), HashSet::new());
    let (mut constants, mut stronger) = (HashMap::new(), Vec::new());
    for Instruction { op, operands } in module.iter_mut() {
        match (*op, &mut operands[..]) {
            (Op::TypePointer, [id, class, _]) if *class == StorageClass::Workgroup as u32 => {
                _ = pointer_types.insert(*id)
            }
            (Op::Variable | Op::AccessChain, [ty, id, ..]) if pointer_types.contains(ty) => {
                _ = pointers.insert(*id)
            }
            (Op::Constant, [ty, id, value]) => _ = constants.insert(*id, [*ty, *value]),
            (Op::ControlBarrier, [_, _, semantics]) => {
                let [ty, bits] = constants[semantics];
                let more = MemorySemantics::MAKE_AVAILABLE | MemorySemantics::MAKE_VISIBLE;
                (*semantics, *next_id) = (*next_id, *next_id + 1);
                let operands = vec![ty, *semantics, bits | more.bits()];
                stronger.push(Instruction {
                    op: Op::Constant,
                    operands,
                });
            }
            (Op::Load, [_, _, pointer])
            | (Op::Store, [pointer, _])
            | (Op::CooperativeMatrixLoadKHR, [_, _, pointer, _, _])
            | (Op::CooperativeMatrixStoreKHR, [pointer, _, _, _])
                if pointers.contains(pointer) =>
            {
                operands.push(MemoryAccess::NON_PRIVATE_POINTER.bits());
            }
            _ => {}
        }
    }
    let code = module
        .iter()
        .position(|it| it.op == Op::Function)
        .expect("there is an entry point");
    module.splice(code..code, stronger);
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &str = "enable wgpu_cooperative_matrix;
        struct Pair { low: f32, high: mat2x2f }
        @group(0) @binding(0) var<storage, read_write> data: array<vec2f>;
        var<workgroup> tile: array<f32, 64>;
        var<private> pairs: array<Pair, 2>;
        @compute @workgroup_size(64)
        fn main(@builtin(local_invocation_index) thread: u32) {
            tile[thread] = data[thread].x + pairs[thread].low;
            workgroupBarrier();
            var fragment = coopLoad<coop_mat8x8<f32, C>>(&tile[0], 8u);
            coopStoreT(fragment, &tile[0], 8u);
            workgroupBarrier();
            data[thread].y = tile[63u - thread];
        }";

    fn translated(source: &str) -> Vec<Instruction> {
        let dialect = Dialect {
            version: (1, 6),
            has_dot_product: true,
        };
        instructions(&translate(source, dialect).unwrap())
    }

    fn operands(module: &[Instruction], op: Op) -> Vec<&[u32]> {
        let all = module.iter().filter(|it| it.op == op);
        all.map(|it| &it.operands[..]).collect()
    }

    #[test]
    fn only_the_types_in_buffers_keep_a_layout() {
        let module = translated(KERNEL);
        let mut strides = operands(&module, Op::Decorate);
        strides.retain(|it| it[1] == Decoration::ArrayStride as u32);
        let buffer = operands(&module, Op::TypeRuntimeArray)[0][0];
        assert_eq!(strides, [[buffer, Decoration::ArrayStride as u32, 8]]);
        // The one member that is left is that of the block around the buffer.
        assert_eq!(operands(&module, Op::MemberDecorate).len(), 1);
    }

    #[test]
    fn barriers_order_workgroup_memory_under_vulkan_s_memory_model() {
        let marked = |module: &[Instruction]| {
            let accesses = [
                (Op::Load, 3),
                (Op::Store, 2),
                (Op::CooperativeMatrixLoadKHR, 5),
                (Op::CooperativeMatrixStoreKHR, 4),
            ];
            accesses.map(|(op, len)| {
                operands(module, op)
                    .iter()
                    .filter(|it| it[len..] == [0x20])
                    .count()
            })
        };
        let module = translated(KERNEL);
        assert_eq!(marked(&module), [1; 4]);
        let (barriers, constants) = (
            operands(&module, Op::ControlBarrier),
            operands(&module, Op::Constant),
        );
        let semantics = barriers
            .iter()
            .map(|it| constants.iter().find(|c| c[1] == it[2]).unwrap()[2]);
        // AcquireRelease, WorkgroupMemory, MakeAvailable and MakeVisible.
        assert_eq!(semantics.collect::<Vec<_>>(), [0x6108; 2]);

        // The older memory model has no such operands.
        let plain: Vec<_> = KERNEL
            .lines()
            .filter(|line| !line.contains("coop"))
            .collect();
        assert_eq!(marked(&translated(&plain.join("\n"))), [0; 4]);
    }
}
