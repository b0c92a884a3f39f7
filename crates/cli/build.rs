//! Lets this package's binaries and tests find libtorch.

fn main() {
    isotrain_build::link_libtorch();
}
