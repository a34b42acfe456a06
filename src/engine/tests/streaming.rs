//! An engine as a browser has it: on a file that is read in ranges, and with no thread of its own.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use kiln_formats::gguf::ByteSource;

use super::*;

struct CountedFile {
    bytes: Vec<u8>,
    reads: Arc<AtomicUsize>,
}

impl ByteSource for CountedFile {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> std::io::Result<()> {
        self.reads.fetch_add(1, Relaxed);
        out.copy_from_slice(&self.bytes[offset as usize..][..out.len()]);
        Ok(())
    }
}

#[test]
fn a_streamed_model_gives_the_same_text_in_turns_and_keeps_no_layer_s_tensor() {
    // Between them they have stacks of experts, and views of a part of a tensor.
    for name in ["mixtral", "phi3-shortrope", "falcon", "qwen35"] {
        let (path, reads) = (
            data(&format!("zoo/{name}.gguf")),
            Arc::<AtomicUsize>::default(),
        );
        let open = |path: &Path| -> Option<Box<dyn ByteSource>> {
            let (bytes, reads) = (std::fs::read(path).ok()?, reads.clone());
            Some(Box::new(CountedFile { bytes, reads }))
        };
        let streamed = Compiled::new(Gguf::stream(&path, open).unwrap(), true).unwrap();
        let gguf = streamed.gguf.clone();
        let (engine, mut worker) =
            Engine::load(opened(streamed), settings(1), one_thread(), &Silent).unwrap();
        let (loaded, request) = (reads.load(Relaxed), request(&random_tokens(1, 20), 1, 5));
        let stream = engine.stream(request.clone()).unwrap();
        while worker.turn() {}
        let text = collect(stream).unwrap().remove(0).tokens;
        assert_eq!(text, Oracle::new(name).answer(&request), "{name}");
        assert_eq!(
            reads.load(Relaxed),
            loaded,
            "{name} read its file after loading"
        );

        // A tensor that had been kept would not be read again.
        let of_layers = gguf
            .tensors()
            .iter()
            .filter(|it| it.name.starts_with("blk."));
        let count = of_layers
            .filter(|tensor| !gguf.data(tensor).is_empty())
            .count();
        assert_eq!(reads.load(Relaxed), loaded + count, "{name}");
    }
}
