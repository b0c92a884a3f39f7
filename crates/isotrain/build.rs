//! Lets this package's tests find libtorch, and tells dependents' build scripts where it is.

fn main() {
    let folder = isotrain_build::link_libtorch();
    println!("cargo::metadata=libtorch_lib={}", folder.display());
}
