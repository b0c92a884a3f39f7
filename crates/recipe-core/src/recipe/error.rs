use std::fmt::Display;

/// What is wrong with a recipe: where, and how to put it right.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct RecipeError {
    place: String,
    problem: String,
}

impl RecipeError {
    pub(super) fn new(place: impl Display, problem: impl Display) -> Self {
        Self { place: place.to_string(), problem: problem.to_string() }
    }

    pub(super) fn at(self, place: &str) -> Self {
        Self::new(place, self.problem)
    }
}

impl From<RecipeError> for isotrain_core::Error {
    fn from(error: RecipeError) -> Self {
        Self::Setting(error.to_string())
    }
}

/// A problem whose place in the file or on the command line is yet to be looked up.
#[derive(Debug)]
pub(super) struct KeyProblem {
    pub key: String,
    pub problem: String,
}

impl KeyProblem {
    pub fn new(key: &str, problem: impl Display) -> Self {
        Self { key: key.into(), problem: problem.to_string() }
    }
}
