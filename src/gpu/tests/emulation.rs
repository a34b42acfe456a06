//! Emulates the subgroups and cooperative matrices of real cards on any adapter with subgroups, by
//! rewriting the built-ins in a module that the unchanged templates gave.
//!
//! Wide shuffles go through workgroup memory. A fragment is an array in each lane: its share of an
//! accumulator is a run of one row, and of an operand it holds all that this run depends on, so a
//! product needs no exchange. Like the worst of drivers, it also flushes subnormal f16 to zero.

use crate::target::{Class, GpuTarget, Matrices};

#[derive(Clone, Copy, Debug)]
pub struct Emulation {
    /// The width of the subgroups that run, and the widest that the device says that it may run.
    pub subgroup: usize,
    pub widest: usize,
    /// Some text of every module, and what a faulty driver takes it for.
    pub fault: Option<[&'static str; 2]>,
}

const SIZE: usize = 16;

const ENTRY: &str = "
var<private> emulated_thread: u32;
var<workgroup> exchange: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    emulated_thread = subgroup * size + lane;
    // The subgroups are numbered backwards, so that nothing can rely on their order.
    let last = (THREADS - 1u) / WIDTH_OF_SUBGROUP;
    let own = emulated_thread / WIDTH_OF_SUBGROUP;
    emulated_main(id, grid, last - own, WIDTH_OF_SUBGROUP, emulated_thread % WIDTH_OF_SUBGROUP);
}

fn emulated_shuffle(value: vec4f, mask: u32) -> vec4f {
    // No real subgroup is narrower than a quad.
    if mask < 4u {
        return subgroupShuffleXor(value, mask);
    }
    var other: vec4f;
    for (var i = 0u; i < 4u; i++) {
        exchange[emulated_thread] = value[i];
        workgroupBarrier();
        // A shuffle past the subgroup gives nothing of use.
        other[i] = select(1e30, exchange[(emulated_thread ^ mask) % THREADS], mask < WIDTH_OF_SUBGROUP);
        workgroupBarrier();
    }
    return other;
}
";

const FRAGMENTS: &str = "
const RUN = 256u / WIDTH_OF_SUBGROUP;
struct EmulatedA { items: array<f32, 16> }
struct EmulatedB { items: array<f32, 16u * RUN> }
struct EmulatedC { items: array<f32, RUN> }

// Each returns the row and the column of one of this lane's items.
fn place_C(i: u32) -> vec2u {
    let lane = emulated_thread % WIDTH_OF_SUBGROUP;
    return vec2u(lane % 16u, lane / 16u * RUN + i);
}
fn place_A(i: u32) -> vec2u { return vec2u(place_C(0u).x, i); }
fn place_B(i: u32) -> vec2u { return vec2u(i % 16u, place_C(i / 16u).y); }

fn coopMultiplyAdd(a: EmulatedA, b: EmulatedB, c: EmulatedC) -> EmulatedC {
    var left = a;
    var right = b;
    var sum = c;
    for (var i = 0u; i < 16u * RUN; i++) {
        sum.items[i / 16u] += left.items[i % 16u] * right.items[i];
    }
    return sum;
}
";

const FLUSHING: &str = "
fn flushed(x: vec2f) -> vec2f { return select(x, vec2f(), abs(x) < vec2f(0x1p-14)); }
fn flushing_unpack(word: u32) -> vec2f { return flushed(unpack2x16float(word)); }
fn flushing_pack(x: vec2f) -> u32 { return pack2x16float(flushed(x)); }
";

impl Emulation {
    pub fn target(self, real: GpuTarget) -> GpuTarget {
        GpuTarget {
            class: Class::Discrete,
            workgroup_bytes: real.workgroup_bytes - 4 * 8 * self.widest,
            subgroups: Some(self.subgroup),
            matrices: Some(Matrices {
                size: SIZE,
                subgroup: self.widest,
                loads_vectors: true,
            }),
            ..real
        }
    }

    pub fn rewrite(self, source: &str) -> String {
        let source = self
            .fault
            .map_or(source.into(), |[text, wrong]| source.replace(text, wrong));
        let mut code = (source.replace("unpack2x16float(", "flushing_unpack("))
            .replace("pack2x16float(", "flushing_pack(")
            + FLUSHING;
        if !code.contains("@builtin(subgroup_id)") {
            return code;
        }
        code = code.replace(
            "@compute @workgroup_size(THREADS)\nfn main",
            "fn emulated_main",
        );
        while let Some(start) = code.find("@builtin(") {
            code.replace_range(start..=start + code[start..].find(')').unwrap(), "");
        }
        code = code.replace("subgroupShuffleXor(", "emulated_shuffle(");
        let left = [
            "subgroupAdd",
            "subgroupMax",
            "subgroupShuffle",
            "subgroupBroadcast",
        ];
        assert!(
            !left.iter().any(|name| code.contains(name)),
            "a built-in is not emulated"
        );
        if code.contains("coop_mat") {
            code = rewrite_matrices(code.replace("enable wgpu_cooperative_matrix;", ""));
        }
        format!(
            "{code}const WIDTH_OF_SUBGROUP = {}u;\n{ENTRY}",
            self.subgroup
        )
    }
}

fn rewrite_matrices(mut code: String) -> String {
    for (scalar, role) in [("f16", "A"), ("f16", "B"), ("f32", "C")] {
        code = code.replace(
            &format!("coop_mat16x16<{scalar}, {role}>"),
            &format!("Emulated{role}"),
        );
    }
    let between = |text: &str, start: &str, end: &str| {
        let (_, rest) = text.split_once(start).unwrap();
        rest.split_once(end).unwrap().0.to_owned()
    };
    // A function cannot take a pointer into an array, so each call gets a function of its own.
    let mut functions = FRAGMENTS.to_owned();
    while let Some(start) = code.find("coopLoad").or_else(|| code.find("coopStoreT")) {
        let call = code[start..][..=code[start..].find(';').unwrap()].to_owned();
        let pointer = &call[call.find('&').unwrap()..];
        let (array, index) = (between(pointer, "&", "["), between(pointer, "[", "],"));
        let (stride, name) = (
            between(pointer, "], ", ");"),
            format!("access_{}", functions.len()),
        );
        let [line, col] = if call.starts_with("coopLoad<") {
            ["y", "x"]
        } else {
            ["x", "y"]
        };
        let item = match between(&code, &format!("var<workgroup> {array}: array<"), ",")
            .starts_with("vec4")
        {
            true => {
                format!("{array}[at + place.{line} * stride + place.{col} / 4u][place.{col} % 4u]")
            }
            false => format!("{array}[at + place.{line} * stride + place.{col}]"),
        };
        let replacement = if call.starts_with("coopLoad") {
            let role = between(
                &code,
                &format!("alias {} = Emulated", between(&call, "<", ">")),
                ";",
            );
            let len = [("A", "16u"), ("B", "16u * RUN"), ("C", "RUN")]
                .iter()
                .find(|it| it.0 == role)
                .unwrap()
                .1;
            functions += &format!(
                "fn {name}(at: u32, stride: u32) -> Emulated{role} {{
                    var fragment: Emulated{role};
                    for (var i = 0u; i < {len}; i++) {{
                        let place = place_{role}(i);
                        fragment.items[i] = f32({item});
                    }}
                    return fragment;
                }}\n"
            );
            format!("{name}({index}, {stride});")
        } else {
            functions += &format!(
                "fn {name}(given: EmulatedC, at: u32, stride: u32) {{
                    var fragment = given;
                    for (var i = 0u; i < RUN; i++) {{
                        let place = place_C(i);
                        {item} = fragment.items[i];
                    }}
                }}\n"
            );
            format!("{name}({}, {index}, {stride});", between(&call, "(", ", &"))
        };
        code.replace_range(start..start + call.len(), &replacement);
    }
    code + &functions
}
