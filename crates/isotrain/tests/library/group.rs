//! Collectives on tensors.

use isotrain::tch::{Device, Kind, Tensor};
use isotrain::{ProcessGroup, ReduceOp, Result, launch_with};
use isotrain_testkit::launcher;

#[test]
fn every_type_and_memory_order_works() {
    let work = |group: ProcessGroup| -> Result<()> {
        let (rank, ranks) = (group.rank() as i64, group.world_size() as i64);
        for kind in [
            Kind::Float,
            Kind::Double,
            Kind::Half,
            Kind::BFloat16,
            Kind::Int64,
            Kind::Int,
            Kind::Uint8,
            Kind::Bool,
        ] {
            // Transposed, so that the values do not lie in row-major order.
            let of = |rank: i64| {
                (Tensor::arange(12, (Kind::Int64, Device::Cpu)) * rank)
                    .to_kind(kind)
                    .view([2, 6])
                    .tr()
            };
            let all = Tensor::stack(&(0..ranks).map(of).collect::<Vec<_>>(), 0);
            let sum = all.sum_dim_intlist(0, false, kind);
            assert_eq!(group.all_gather(&of(rank))?, all, "{kind:?}");
            assert_eq!(
                group.reduce_scatter(&of(rank), ReduceOp::Sum)?,
                sum.chunk(ranks, 0)[group.rank()]
            );
            let mut values = of(rank);
            group.all_reduce(&mut values, ReduceOp::Sum)?;
            assert_eq!(values, sum, "{kind:?}");
            let mut values = of(rank);
            group.broadcast(&mut values, group.world_size() - 1)?;
            assert_eq!(values, of(ranks - 1), "{kind:?}");
        }

        let mut leaf = Tensor::from(rank as f32).set_requires_grad(true);
        group.all_reduce(&mut leaf, ReduceOp::Mean)?;
        assert_eq!(leaf.double_value(&[]), (ranks - 1) as f64 / 2.0);
        assert!(group.all_reduce(&mut Tensor::from(1_i16), ReduceOp::Sum).is_err());
        assert!(group.broadcast(&mut Tensor::new(), 0).is_err());
        Ok(())
    };
    for nproc in [1, 3] {
        launch_with(&launcher(nproc), work).unwrap();
    }
}
