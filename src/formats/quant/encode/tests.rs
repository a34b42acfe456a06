use super::*;

fn encoded(encoder: &Encoder, weights: &[f32]) -> Vec<u8> {
    let mut out = vec![0xaa; encoder.format.bytes(weights.len())];
    encoder.encode(weights, &mut out);
    out
}

#[test]
fn q8_0_scales_the_largest_weight_to_127_and_rounds_halves_away_from_zero() {
    let mut weights = [0.0; 64];
    weights[..6].copy_from_slice(&[-254.0, 1.0, -1.0, 1f32.next_down(), 5.0, 100.0]);
    let mut expected = [0; 68];
    expected[..8].copy_from_slice(&[0x00, 0x40, 0x81, 1, 0xff, 0, 3, 50]);
    assert_eq!(encoded(&Encoder::Q8_0, &weights), expected);
}

#[test]
fn floats_are_little_endian() {
    assert_eq!(encoded(&Encoder::F32, &[-1.5]), [0, 0, 0xc0, 0xbf]);
    assert_eq!(encoded(&Encoder::BF16, &[-1.5]), [0xc0, 0xbf]);
    assert_eq!(encoded(&Encoder::F16, &[-1.5]), [0x00, 0xbe]);
}

/// Returns roughly normal numbers with a standard deviation of 1.
fn gaussian(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut draw = || (0..12).map(|_| random.f32()).sum::<f32>() - 6.0;
    (0..len).map(|_| draw()).collect()
}

fn round_trip(encoder: &Encoder, weights: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    let mut bytes = vec![0xaa; encoder.format.bytes(weights.len())];
    encoder.encode_weighted(weights, importance, &mut bytes);
    let mut decoded = vec![0.0; weights.len()];
    encoder.format.decode(&bytes, &mut decoded);
    decoded
}

fn rms_error(a: &[f32], b: &[f32]) -> f32 {
    let squares: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / a.len() as f32).sqrt()
}

fn searching() -> impl Iterator<Item = &'static Encoder> {
    Encoder::all().filter(|encoder| encoder.format.block_bytes < encoder.format.block_len)
}

#[test]
fn no_format_has_a_greater_error_than_ggml_gives_it() {
    // Each limit is the root mean square error of `ggml_quantize_chunk` on the same tensor.
    let limits = [
        (Encoder::Q4_0, 0.005643),
        (Encoder::Q4_1, 0.004995),
        (Encoder::Q5_0, 0.002819),
        (Encoder::Q5_1, 0.002429),
        (Encoder::Q2_K, 0.01789),
        (Encoder::Q3_K, 0.009229),
        (Encoder::Q4_K, 0.004575),
        (Encoder::Q5_K, 0.002325),
        (Encoder::Q6_K, 0.001091),
        (Encoder::IQ4_NL, 0.004885),
        (Encoder::IQ4_XS, 0.004928),
    ];
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/data/formats/f16.gguf"
    );
    let model = crate::gguf::Gguf::open(path.as_ref()).unwrap();
    let mut weights = vec![0.0; 256 * 256];
    F16.decode(
        model.data(model.tensor("blk.0.ffn_up.weight").unwrap()),
        &mut weights,
    );
    for (encoder, limit) in limits {
        let error = rms_error(&round_trip(&encoder, &weights, None), &weights);
        assert!(error <= limit, "{}: {error} against {limit}", encoder.tag());
    }
}

#[test]
fn a_block_does_not_depend_on_its_neighbours() {
    let weights = gaussian(5 * 256, 2);
    for encoder in searching() {
        let blocks = weights.chunks(encoder.format.block_len);
        let apart: Vec<_> = blocks.flat_map(|block| encoded(encoder, block)).collect();
        assert_eq!(encoded(encoder, &weights), apart, "{}", encoder.tag());
    }
}

#[test]
fn important_columns_come_out_more_exactly() {
    let (weights, is_important) = (gaussian(8 * 768, 3), |column: usize| {
        column.is_multiple_of(11)
    });
    let importance: Vec<_> = (0..weights.len())
        .map(|c| if is_important(c) { 1e9 } else { 1e7 })
        .collect();
    let important = |all: &[f32]| -> Vec<f32> {
        (0..all.len())
            .filter(|&c| is_important(c))
            .map(|c| all[c])
            .collect()
    };
    for encoder in searching() {
        let [plain, guided] = [None, Some(&importance[..])].map(|importance| {
            rms_error(
                &important(&round_trip(encoder, &weights, importance)),
                &important(&weights),
            )
        });
        assert!(
            guided < 0.85 * plain,
            "{}: {guided} against {plain}",
            encoder.tag()
        );
    }
}

#[test]
fn awkward_blocks_stay_close() {
    let noise = gaussian(256, 4);
    let cases: [(&str, &dyn Fn(usize) -> f32); 8] = [
        ("zeros", &|_| 0.0),
        ("constant", &|_| 0.3),
        ("negative constant", &|_| -0.3),
        ("far from zero", &|i| 5.0 + noise[i] / 1000.0),
        ("one spike", &|i| if i == 77 { -9.0 } else { 0.0 }),
        ("subnormal", &|i| noise[i] * 1e-40),
        ("tiny", &|i| noise[i] * 1e-20),
        ("the largest", &|i| 65504f32.copysign(noise[i])),
    ];
    for (encoder, (case, weight)) in searching().flat_map(|e| cases.map(|case| (e, case))) {
        let weights: Vec<_> = (0..256).map(weight).collect();
        for importance in [None, Some(&[0.0; 256][..]), Some(&[f32::MAX; 256][..])] {
            let error = rms_error(&round_trip(encoder, &weights, importance), &weights);
            let size = rms_error(&weights, &[0.0; 256]);
            assert!(
                error <= 0.15 * size + 1e-10,
                "{}, {case}: {error}",
                encoder.tag()
            );
        }
    }
}
