//! The matrices that take tiles and filters to Winograd's points, and back.

use pulp::Simd;

/// The side of the largest input tile.
pub(crate) const SIDE: usize = 6;

#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    rows: usize,
    columns: usize,
    values: [[f32; SIDE]; SIDE],
}

/// The algorithm for output tiles of `N` × `N`: `OUTPUT((FILTER(g)) ∘ INPUT(d))`.
pub(crate) struct Winograd<const N: usize>;

impl<const N: usize> Winograd<N> {
    /// Those beside infinity. These round less than the usual 0, ±1 and ±2, and are exact in `f32`.
    const NODES: &[f64] = if N == 2 { &[0.0, 1.0, -1.0] } else { &[0.0, 0.625, -0.625, 1.5, -1.5] };
    pub const POINTS: usize = (N + 2) * (N + 2);

    pub const INPUT: Matrix = lagrange(Self::NODES);
    pub const FILTER: Matrix = powers(Self::NODES, 3, true);
    pub const OUTPUT: Matrix = Self::OUTPUT_GRADIENT.transposed();
    pub const OUTPUT_GRADIENT: Matrix = powers(Self::NODES, N, false);
    pub const FILTER_GRADIENT: Matrix = Self::FILTER.transposed();
}

/// Evaluates a polynomial of `terms` coefficients, if `normalised` over Lagrange's denominators.
const fn powers(nodes: &[f64], terms: usize, normalised: bool) -> Matrix {
    let mut matrix = Matrix { rows: nodes.len() + 1, columns: terms, values: [[0.0; SIDE]; SIDE] };
    let mut row = 0;
    while row < nodes.len() {
        let (mut power, mut other, mut term) = (1.0, 0, 0);
        while normalised && other < nodes.len() {
            power /= if other == row { 1.0 } else { nodes[row] - nodes[other] };
            other += 1;
        }
        while term < terms {
            matrix.values[row][term] = power as f32;
            (power, term) = (power * nodes[row], term + 1);
        }
        row += 1;
    }
    matrix.values[row][terms - 1] = 1.0;
    matrix
}

/// Row `r` has the coefficients of the polynomial whose roots are all nodes but node `r`.
const fn lagrange(nodes: &[f64]) -> Matrix {
    let side = nodes.len() + 1;
    let mut matrix = Matrix { rows: side, columns: side, values: [[0.0; SIDE]; SIDE] };
    let mut row = 0;
    while row < side {
        let (product, mut node) = (&mut matrix.values[row], 0);
        product[0] = 1.0;
        while node < nodes.len() {
            let mut term = if node == row { 0 } else { side };
            while term > 0 {
                term -= 1;
                let lower = if term == 0 { 0.0 } else { product[term - 1] };
                product[term] = lower - nodes[node] as f32 * product[term];
            }
            node += 1;
        }
        row += 1;
    }
    matrix
}

/// Runs `body` with `index` from 0 to `count`, as straight code in which the index is a constant.
macro_rules! unrolled {
    ($index:ident in $count:expr => $body:expr) => {
        unrolled!($index, $count, $body, 0 1 2 3 4 5)
    };
    ($index:ident, $count:expr, $body:expr, $($value:literal)*) => {{
        $(if $value < $count {
            let $index = $value;
            $body;
        })*
    }};
}

impl Matrix {
    const fn transposed(self) -> Self {
        let (mut values, mut at) = (self.values, 0);
        while at < SIDE * SIDE {
            values[at / SIDE][at % SIDE] = self.values[at % SIDE][at / SIDE];
            at += 1;
        }
        Self { rows: self.columns, columns: self.rows, values }
    }

    /// `self · X · selfᵀ` in each lane. `load` and `store` take a row and a column.
    ///
    /// It is fast only where it is inlined with a constant matrix, whose zeros then cost nothing.
    #[inline(always)]
    pub fn apply<S: Simd>(
        &self,
        simd: S,
        load: impl Fn(usize, usize) -> S::f32s,
        mut store: impl FnMut(usize, usize, S::f32s),
    ) {
        let zeros = [simd.splat_f32s(0.0); SIDE];
        let mut halfway = [zeros; SIDE];
        for (row, halfway) in halfway.iter_mut().enumerate().take(self.columns) {
            let mut values = zeros;
            unrolled!(column in self.columns => values[column] = load(row, column));
            unrolled!(column in self.rows => halfway[column] = self.dot(simd, column, &values));
        }
        #[allow(clippy::needless_range_loop)]
        for column in 0..self.rows {
            let mut values = zeros;
            unrolled!(row in self.columns => values[row] = halfway[row][column]);
            unrolled!(row in self.rows => store(row, column, self.dot(simd, row, &values)));
        }
    }

    #[inline(always)]
    fn dot<S: Simd>(&self, simd: S, row: usize, values: &[S::f32s; SIDE]) -> S::f32s {
        let mut sum = None;
        unrolled!(column in self.columns => {
            let (factor, value) = (self.values[row][column], values[column]);
            sum = match sum {
                _ if factor == 0.0 => sum,
                None => Some(simd.mul_f32s(simd.splat_f32s(factor), value)),
                Some(sum) => Some(simd.mul_add_e_f32s(simd.splat_f32s(factor), value, sum)),
            }
        });
        sum.unwrap_or(simd.splat_f32s(0.0))
    }
}
