// Splits a function that loads and decodes weights into two phases, without knowing its encoding,
// so that the loads of one block are in flight while the previous block is multiplied.
//
// The function is called twice. In the first call its loads are recorded, and its result is
// dropped. In the second they are replayed. The phase and every slot are constants once the calls
// are inlined, so the compiler keeps only the loads of the first, and the arithmetic of the second.

// There is a recording for each of a thread's half blocks. In it, weights.wgsl has a slot for each
// of two scales, four bytes of group scales, and eight words.
var<private> recorded: array<array<u32, 14>, HALVES>;
var<private> recording: u32;
var<private> is_replaying: bool;

fn prefetched(slot: u32, word: u32) -> u32 {
    if !is_replaying {
        recorded[recording][slot] = word;
    }
    return recorded[recording][slot];
}
