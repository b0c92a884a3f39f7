use crate::job::{isotrain, json_lines};

#[test]
fn the_all_reduce_benchmark_prints_a_line_a_size() {
    let output =
        isotrain().args(["bench", "allreduce", "--nproc", "3", "--json"]).output().unwrap();
    assert!(output.status.success());
    let lines = json_lines(&output.stdout);
    let kib: Vec<_> = lines.iter().map(|line| line["bytes"].as_u64().unwrap() >> 10).collect();
    assert_eq!(kib, [1, 16, 64, 256, 1024, 25_600]);
    assert!(lines.iter().all(|line| line["microseconds"].as_f64() > Some(0.0)));
}
