// NCCL, as a library of its own: linking it into a program would load CUDA in every run.
// A vendor's back end is connected by a library that exports the same function.

#define USE_C10D_NCCL
#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

extern "C" void isotrain_device_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                        c10::intrusive_ptr<c10d::Backend>& backend) {
  auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->group_name = "isotrain";
  options->global_ranks_in_group.resize(size);
  std::iota(options->global_ranks_in_group.begin(), options->global_ranks_in_group.end(), 0);
  backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
}
