// A total order of a row's numbers: the higher first, and of equals the lower token. A NaN beats
// every number, so that the sampler sees it.

// The number as an integer of the same order, and the token.
alias Entrant = vec2u;

const NOBODY = Entrant(0u, 0xffffffffu);

fn entrant(row: u32, token: u32) -> Entrant {
    let bits = bitcast<u32>(score(row, token));
    let size = bits & 0x7fffffffu;
    let key = select(0x80000000u + size, 0x80000000u - size, bits != size);
    return Entrant(select(key, 0xffffffffu, size > 0x7f800000u), token);
}

fn beats(a: Entrant, b: Entrant) -> bool {
    return a.x > b.x || (a.x == b.x && a.y < b.y);
}

fn better(a: Entrant, b: Entrant) -> Entrant {
    return select(b, a, beats(a, b));
}
