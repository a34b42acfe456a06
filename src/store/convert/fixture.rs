//! A one-layer Llama checkpoint for tests to modify.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

pub struct Checkpoint {
    /// The JSON files, by name without the extension.
    pub json: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub dtype: Dtype,
    pub shards: usize,
}

impl Checkpoint {
    /// Builds a model with four query heads and two KV heads of size 8. Its intermediate size of 40
    /// is not a whole number of Q8_0 blocks.
    pub fn tiny() -> Self {
        let json = json!({
            "config": {
                "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": true,
                "vocab_size": 8, "hidden_size": 32, "intermediate_size": 40,
                "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
                "max_position_embeddings": 4096, "rope_scaling": null,
            },
            "tokenizer": {
                "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
                "added_tokens": [
                    {"id": 3, "content": "<s>", "special": true},
                    {"id": 4, "content": "</s>", "special": true},
                    {"id": 5, "content": "<|end|>"},
                    {"id": 6, "content": "<think>"},
                ],
                "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
            },
            "tokenizer_config": {"bos_token": {"content": "<s>"}, "eos_token": "</s>"},
        });
        let mut checkpoint = Self {
            json,
            tensors: BTreeMap::new(),
            dtype: Dtype::F32,
            shards: 1,
        };
        checkpoint.add("model.embed_tokens.weight", &[8, 32]);
        checkpoint.add("model.norm.weight", &[32]);
        let layer: [(&str, &[usize]); 9] = [
            ("input_layernorm", &[32]),
            ("post_attention_layernorm", &[32]),
            ("self_attn.q_proj", &[32, 32]),
            ("self_attn.k_proj", &[16, 32]),
            ("self_attn.v_proj", &[16, 32]),
            ("self_attn.o_proj", &[32, 32]),
            ("mlp.gate_proj", &[40, 32]),
            ("mlp.up_proj", &[40, 32]),
            ("mlp.down_proj", &[32, 40]),
        ];
        for (name, shape) in layer {
            checkpoint.add(&format!("model.layers.0.{name}.weight"), shape);
        }
        checkpoint
    }

    /// Adds a tensor in which every weight is the index of its row.
    pub fn add(&mut self, name: &str, shape: &[usize]) {
        let row_len: usize = shape[1..].iter().product();
        let weights = (0..shape[0] * row_len).map(|at| (at / row_len) as f32);
        self.tensors
            .insert(name.into(), (shape.to_vec(), weights.collect()));
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        let mut json = self.json.clone();
        let narrow = |x: &f32| match self.dtype {
            Dtype::F16 => half::f16::from_f32(*x).to_le_bytes().to_vec(),
            Dtype::BF16 => x.to_le_bytes()[2..].to_vec(),
            _ => x.to_le_bytes().to_vec(),
        };
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".into(),
                _ => format!("model-{shard}.safetensors"),
            };
            let tensors = self.tensors.iter().skip(shard).step_by(self.shards);
            let tensors: Vec<(_, _, Vec<u8>)> = tensors
                .map(|(name, (shape, weights))| {
                    (name, shape, weights.iter().flat_map(narrow).collect())
                })
                .collect();
            let views = tensors.iter().map(|(name, shape, bytes)| {
                if self.shards > 1 {
                    json["model.safetensors.index"]["weight_map"][name] = json!(file);
                }
                (
                    name,
                    TensorView::new(self.dtype, shape.to_vec(), bytes).unwrap(),
                )
            });
            let bytes = safetensors::serialize(views, None).unwrap();
            files.insert(file, bytes);
        }
        for (name, value) in json.as_object().unwrap() {
            files.insert(format!("{name}.json"), value.to_string().into_bytes());
        }
        files
    }

    pub fn save(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        for (name, bytes) in self.files() {
            fs::write(folder.join(name), bytes).unwrap();
        }
    }
}
