use std::fmt;

use serde_json::{Value, json};

use crate::identity::number;
use crate::step::Slot;
use crate::{Error, Result};

/// Multipliers of the learning rate and the weight decay, by parameter name.
///
/// ```
/// # use isotrain_core::schedule::ParamGroups;
/// let groups = ParamGroups::new().no_decay_on_biases_and_norms().scale("backbone.", 0.1, 1.0);
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ParamGroups {
    rules: Vec<(String, Multipliers)>,
    spare_vectors: bool,
}

/// What one parameter's learning rate and weight decay are multiplied by.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub struct Multipliers {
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

    /// Adds the rules to an optimizer's `settings`, for a run's identity.
    #[doc(hidden)]
    pub fn add_to(&self, mut settings: Value) -> Value {
        let rule = |(prefix, Multipliers { lr, decay }): &(String, Multipliers)| json!({"prefix": prefix, "lr_mult": number(*lr), "decay_mult": number(*decay)});
        settings["groups"] = self.rules.iter().map(rule).collect();
        settings["decay_biases_and_norms"] = (!self.spare_vectors).into();
        settings
    }

    /// Each parameter's multipliers.
    #[doc(hidden)]
    pub fn resolve(&self, slots: &[Slot]) -> Result<Vec<Multipliers>> {
        for (prefix, Multipliers { lr, decay }) in &self.rules {
            check_not_negative(
                &format!("group `{prefix}`"),
                &[("rate multiplier", *lr), ("decay multiplier", *decay)],
            )?;
            if !slots.iter().any(|slot| slot.starts_with(prefix)) {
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
        Ok(slots.iter().map(of_slot).collect())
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

/// Fails unless each of the `owner`'s named settings is finite, and 0 or more.
pub fn check_not_negative(owner: &str, settings: &[(&str, f64)]) -> Result<()> {
    match settings.iter().find(|(_, value)| !(*value >= 0.0 && value.is_finite())) {
        Some((name, value)) => {
            Err(Error::Setting(format!("{owner}'s {name} must be 0 or more, not {value}")))
        }
        None => Ok(()),
    }
}
