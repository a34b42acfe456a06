// Sort keys that put a row's values in a total order: higher values first, and the lower token
// first in a tie. A NaN precedes every number, so that the sampler sees it.

// The value mapped to an integer that sorts in the same order, and the token.
alias SortKey = vec2u;

const LAST_KEY = SortKey(0u, 0xffffffffu);

fn sort_key(row: u32, token: u32) -> SortKey {
    let bits = bitcast<u32>(score(row, token));
    let magnitude = bits & 0x7fffffffu;
    let key = select(0x80000000u + magnitude, 0x80000000u - magnitude, bits != magnitude);
    return SortKey(select(key, 0xffffffffu, magnitude > 0x7f800000u), token);
}

fn precedes(a: SortKey, b: SortKey) -> bool {
    return a.x > b.x || (a.x == b.x && a.y < b.y);
}

fn first_of(a: SortKey, b: SortKey) -> SortKey {
    return select(b, a, precedes(a, b));
}
