// The sequences of a step. Record `i` of `inputs` starts with sequence `i`.

struct Sequence {
    first_row: u32,
    rows: u32,
    // The position of its first row.
    position: u32,
    // Its slot of recurrent state.
    slot: u32,
    // Where its page tables start in `inputs`.
    tables: u32,
}

fn sequence(index: u32) -> Sequence {
    let at = FIRST_RECORD + index * RECORD;
    return Sequence(inputs[at], inputs[at + 1u], inputs[at + 2u], inputs[at + 3u], inputs[at + 4u]);
}

const NO_SLOT = 0xffffffffu;

// The slot that gets a copy of the state after this row, or NO_SLOT.
fn marked_slot(row: u32) -> u32 {
    return inputs[FIRST_RECORD + row * RECORD + 5u] - 1u;
}
