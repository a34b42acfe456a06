// Finds the sequence that a row of the step belongs to, in a kernel that has sequences.wgsl.

fn sequence_of(row: u32) -> Sequence {
    var index = 0u;
    while index + 1u < step.sequences && sequence(index + 1u).first_row <= row {
        index++;
    }
    return sequence(index);
}
