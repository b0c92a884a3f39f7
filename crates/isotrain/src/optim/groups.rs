use std::fmt;

use crate::variables::{Layout, Slot};
use crate::{Error, Result};

/// Multipliers of the learning rate and the weight decay, by parameter name.
///
/// ```
/// use isotrain::{Adam, ParamGroups};
///
/// let groups = ParamGroups::new().no_decay_on_biases_and_norms().scale("backbone.", 0.1, 1.0);
/// let optimizer = Adam::adamw(1e-3, 0.05).with_groups(groups);
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ParamGroups {
    rules: Vec<(String, Multipliers)>,
    spare_vectors: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Multipliers {
    pub lr: f64,
    pub decay: f64,
}

impl ParamGroups {
    /// Treats all parameters alike.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the rate and the decay where a name starts with `prefix`. The longest match wins.
    pub fn scale(mut self, prefix: &str, lr: f64, decay: f64) -> Self {
        self.rules.push((prefix.into(), Multipliers { lr, decay }));
        self
    }

    /// Turns the decay off for parameters of at most one dimension.
    pub fn no_decay_on_biases_and_norms(self) -> Self {
        Self { spare_vectors: true, ..self }
    }

    pub(super) fn resolve(&self, layout: &Layout) -> Result<Vec<Multipliers>> {
        for (prefix, Multipliers { lr, decay }) in &self.rules {
            super::check_not_negative(
                &format!("group `{prefix}`"),
                &[("rate multiplier", *lr), ("decay multiplier", *decay)],
            )?;
            if !layout.slots.iter().any(|slot| slot.starts_with(prefix)) {
                return Err(Error::Setting(format!(
                    "there is a group for `{prefix}`, but no parameter's name starts so"
                )));
            }
        }
        let of_slot = |slot: &Slot| {
            let rule = self
                .rules
                .iter()
                .filter(|(prefix, _)| slot.starts_with(prefix))
                .max_by_key(|(prefix, _)| prefix.len());
            let Multipliers { lr, decay } =
                rule.map_or(Multipliers { lr: 1.0, decay: 1.0 }, |rule| rule.1);
            Multipliers {
                lr,
                decay: if self.spare_vectors && slot.shape.len() <= 1 { 0.0 } else { decay },
            }
        };
        Ok(layout.slots.iter().map(of_slot).collect())
    }
}

impl fmt::Display for ParamGroups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (prefix, Multipliers { lr, decay }) in &self.rules {
            write!(f, ", `{prefix}` at {lr}× rate and {decay}× decay")?;
        }
        f.write_str(if self.spare_vectors { ", no decay on biases and norms" } else { "" })
    }
}
