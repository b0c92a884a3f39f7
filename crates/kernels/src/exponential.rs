//! An exponential function that the compiler can vectorise.

use std::f32::consts::LOG2_E;

/// For values up to 0, to within two units in the last place. Results below 2e-38 are 0.
#[inline(always)]
pub(crate) fn exp(power: f32) -> f32 {
    // Adding this rounds to a whole number, which the last bits then hold.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, of which the first has few enough bits to be multiplied exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let rounded = power.mul_add(LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(-LN_2[1], twos.mul_add(-LN_2[0], power));
    let mut series = 1.0f32 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if power < -87.0 { 0.0 } else { series * scale }
}

#[test]
fn the_exponential_is_within_two_units_in_the_last_place() {
    for power in (0..87_000).map(|step| step as f32 / -1000.0) {
        let (found, exact) = (exp(power), f64::from(power).exp() as f32);
        assert!(found.to_bits().abs_diff(exact.to_bits()) <= 2, "exp({power}) is {found}");
    }
}
