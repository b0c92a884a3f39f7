//! Loss scaling for fp16, with the policy of PyTorch's `GradScaler`.

use serde::{Deserialize, Serialize};

const GROW_AFTER: u64 = 2000;

/// The scale is a power of two, so scaling and unscaling change no bit that does not overflow.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Scaler {
    pub(super) scale: f64,
    sound_phases: u64,
}

impl Default for Scaler {
    fn default() -> Self {
        Self { scale: 65_536.0, sound_phases: 0 }
    }
}

impl Scaler {
    pub(super) fn after_sound_phase(&mut self) {
        self.sound_phases += 1;
        if self.sound_phases >= GROW_AFTER {
            *self = Self { scale: self.scale * 2.0, sound_phases: 0 };
        }
    }

    /// Halves the scale, and says whether it could have caused the overflow.
    pub(super) fn back_off(&mut self) -> bool {
        // Below 1, since the gradient of a loss that is summed over many things is large itself.
        let could_be_the_scale = self.scale > 1.0 / 65_536.0;
        if could_be_the_scale {
            *self = Self { scale: self.scale / 2.0, sound_phases: 0 };
        }
        could_be_the_scale
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_halves_on_overflow_and_doubles_after_an_unbroken_run() {
        let mut scaler = Scaler::default();
        (1..GROW_AFTER).for_each(|_| scaler.after_sound_phase());
        assert!(scaler.back_off());
        (1..GROW_AFTER).for_each(|_| scaler.after_sound_phase());
        assert_eq!(scaler.scale, 32_768.0);
        scaler.after_sound_phase();
        assert_eq!(scaler.scale, 65_536.0);
        assert_eq!(std::iter::from_fn(|| scaler.back_off().then_some(())).count(), 32);
    }
}
