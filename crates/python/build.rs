//! Lets the module find libtorch, although `import torch` has usually loaded it.

fn main() {
    isotrain_build::link_libtorch();
}
