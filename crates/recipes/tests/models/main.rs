//! The built-in models.

mod built_in;
mod pytorch;
