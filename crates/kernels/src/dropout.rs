//! Dropout whose draws follow from a key and each value's place, so that no mask need be kept.

use crate::Kernels;

/// The values of a piece, whose places fit in 32 bits.
const PIECE: usize = 1 << 30;

/// A bijection in which each bit of the input flips about half of the output's.
#[inline(always)]
fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

impl Kernels {
    /// Multiplies a `share` of the values by 0, and scales the others up. It is its own gradient.
    pub fn drop_out(self, input: &[f32], share: f64, key: u64, output: &mut [f32]) {
        assert_eq!(input.len(), output.len());
        let (least, scale) = ((share * 2f64.powi(32)) as u32, (1.0 - share).recip() as f32);
        for ((input, output), piece) in input.chunks(PIECE).zip(output.chunks_mut(PIECE)).zip(0..) {
            let (inner, outer) = (key as u32, (key >> 32) as u32 ^ mix(piece));
            // Behind a reference, `scale` would be loaded in a branch, which AVX2 cannot vectorise.
            self.vectorised(
                #[inline(always)]
                move || {
                    for (place, (output, input)) in output.iter_mut().zip(input).enumerate() {
                        let draw = mix(mix(place as u32 ^ inner) ^ outer);
                        *output = input * if draw >= least { scale } else { 0.0 };
                    }
                },
            );
        }
    }
}
