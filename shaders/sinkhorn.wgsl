// The Sinkhorn-Knopp iteration. A thread keeps one token's SIZE by SIZE matrix in registers, and
// writes it transposed.

alias Matrix = array<array<f32, SIZE>, SIZE>;

// Divides each column by its sum, and returns the transpose.
fn normalize_columns(matrix: Matrix) -> Matrix {
    var result: Matrix;
    for (var col = 0u; col < SIZE; col++) { // unroll
        var total = EPS;
        for (var i = 0u; i < SIZE; i++) { // unroll
            total += matrix[i][col];
        }
        for (var i = 0u; i < SIZE; i++) { // unroll
            result[col][i] = matrix[i][col] / total;
        }
    }
    return result;
}

fn run(group: u32, thread: u32) {
    let row = group * THREADS + thread;
    if row >= row_count() {
        return;
    }
    var matrix: Matrix;
    for (var i = 0u; i < SIZE; i++) { // unroll
        var most = x(row, i * SIZE);
        for (var col = 0u; col < SIZE; col++) { // unroll
            most = max(most, x(row, i * SIZE + col));
        }
        var total = 0.0;
        for (var col = 0u; col < SIZE; col++) { // unroll
            matrix[i][col] = exp(x(row, i * SIZE + col) - most);
            total += matrix[i][col];
        }
        for (var col = 0u; col < SIZE; col++) { // unroll
            matrix[i][col] = matrix[i][col] / total + EPS;
        }
    }
    for (var turn = 0u; turn < opaque(2u * ITERATIONS - 1u); turn++) {
        matrix = normalize_columns(matrix);
    }
    for (var i = 0u; i < SIZE; i++) { // unroll
        for (var col = 0u; col < SIZE; col++) { // unroll
            write(row, i * SIZE + col, matrix[i][col]);
        }
    }
}
