// A libtorch plug-in with three devices, for tests. The CPU's kernels do the work at once, but
// whatever would go wrong or slow on a GPU shows:
//
// - Its addresses cannot be read by the host, and its tensors do not mix with the CPU's.
// - Streams that touch the same memory with no event between them are an error.
// - What is copied to the host without blocking is NaN until the host has waited for it.
// - Kernels that CUDA has in no deterministic form are refused in that mode.
// - Each wait that would leave a GPU idle is a line in the file that MOCK_DEVICE_LOG names.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include <fstream>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace {

constexpr auto kMock = at::kPrivateUse1;
constexpr uintptr_t kUnreadable = uintptr_t{1} << 62;
// With fewer kernels queued behind an event, waiting for it counts as leaving the device idle.
constexpr int64_t kBusy = 30;

// How many kernels of each stream are known to have ended.
using Clock = std::array<int64_t, 4>;

struct Block {
  size_t bytes;
  // When a stream last touched a range.
  std::map<std::tuple<uintptr_t, uintptr_t, int>, int64_t> touched;
};

struct Download {
  at::Tensor target, values;
  int stream;
  int64_t time;
};

struct State {
  std::recursive_mutex lock;
  std::map<uintptr_t, Block> blocks;
  std::set<const void*> pinned;
  std::array<Clock, 4> streams{};
  Clock host{};
  std::vector<Download> downloads;
  int streams_made = 0;
  at::Generator generator = at::detail::createCPUGenerator();
}& state = *new State;

thread_local c10::DeviceIndex current_device = 0;
thread_local int current_stream = 0;
// Copies that only serve the imitation are neither checked nor logged.
thread_local bool imitating = false;

struct Imitation {
  bool before = std::exchange(imitating, true);
  ~Imitation() { imitating = before; }
};

void log(const std::string& line) {
  if (const char* path = std::getenv("MOCK_DEVICE_LOG")) std::ofstream(path, std::ios::app) << line + "\n";
}

void learn(Clock& own, const Clock& other) {
  for (size_t at = 0; at < own.size(); ++at) own[at] = std::max(own[at], other[at]);
}

void host_waits_for(const Clock& clock) {
  const std::lock_guard held(state.lock);
  learn(state.host, clock);
  std::erase_if(state.downloads, [](const Download& download) {
    if (download.time > state.host[download.stream]) return false;
    download.target.copy_(download.values);
    return true;
  });
}

void host_waits(const std::string& why) {
  log("wait: " + why);
  const std::lock_guard held(state.lock);
  host_waits_for(state.streams[current_stream]);
}

// Queues a kernel on the current stream.
void launch(const std::string& name, at::TensorList tensors) {
  const std::lock_guard held(state.lock);
  Clock& clock = state.streams[current_stream];
  learn(clock, state.host);
  ++clock[current_stream];
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !tensor.is_privateuseone() || tensor.numel() == 0) continue;
    const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const auto end = start + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    auto& touched = std::prev(state.blocks.upper_bound(start))->second.touched;
    for (const auto& [range, time] : touched) {
      const auto [first, last, stream] = range;
      TORCH_CHECK(last <= start || end <= first || time <= clock[stream], name, " on stream ", current_stream,
                  " races with stream ", stream);
    }
    touched[{start, end, current_stream}] = clock[current_stream];
  }
}

at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* address = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) & ~kUnreadable);
  return at::from_blob(address, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
}

struct DeviceMemory : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* memory = std::memset(std::aligned_alloc(64, bytes / 64 * 64 + 64), 0xff, bytes);
    const uintptr_t address = reinterpret_cast<uintptr_t>(memory) | kUnreadable;
    const std::lock_guard held(state.lock);
    state.blocks[address] = {bytes, {}};
    const auto release = [](void* memory) {
      const std::lock_guard held(state.lock);
      state.blocks.erase(reinterpret_cast<uintptr_t>(memory) | kUnreadable);
      std::free(memory);
    };
    return {reinterpret_cast<void*>(address), memory, release, {kMock, current_device}};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not imitated"); }
} device_memory;

struct PinnedMemory : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* memory = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    const std::lock_guard held(state.lock);
    state.pinned.insert(memory);
    const auto release = [](void* memory) {
      const std::lock_guard held(state.lock);
      state.pinned.erase(memory);
      std::free(memory);
    };
    return {memory, memory, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_memory;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return state.generator; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* memory) const override {
    const std::lock_guard held(state.lock);
    return state.pinned.contains(memory);
  }
};

struct Driver : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, int id) { return c10::Stream(c10::Stream::UNSAFE, device, id); }
  c10::DeviceType type() const override { return kMock; }
  c10::DeviceIndex deviceCount() const noexcept override { return 3; }
  c10::Device getDevice() const override { return {kMock, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = device.index(); }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override { return {kMock, std::exchange(current_device, device.index())}; }
  c10::Stream getStream(c10::Device device) const override { return stream(device, current_stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return stream(device, 1 + state.streams_made++ % 3); }
  c10::Stream exchangeStream(c10::Stream other) const override { return stream(other.device(), std::exchange(current_stream, other.id())); }

  using Event = std::pair<int, Clock>;
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    const std::lock_guard held(state.lock);
    delete static_cast<Event*>(std::exchange(*event, new Event(stream.id(), state.streams[stream.id()])));
  }
  void block(void* event, const c10::Stream& stream) const override {
    const std::lock_guard held(state.lock);
    learn(state.streams[stream.id()], static_cast<Event*>(event)->second);
  }
  void synchronizeEvent(void* event) const override {
    const std::lock_guard held(state.lock);
    const auto& [stream, clock] = *static_cast<Event*>(event);
    if (state.streams[stream][stream] - clock[stream] < kBusy) log("wait: event");
    host_waits_for(clock);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef shape, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(shape, &device_memory, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, kKeys, c10::dtype_or_default(type));
}

const at::Tensor& resize_to(const at::Tensor& tensor, c10::IntArrayRef shape, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == shape) return tensor;
  const at::Tensor home = at::empty(shape, tensor.options(), format);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(home.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, home.strides(), 0);
  return tensor;
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (!imitating) launch("a copy", {source, target});
  if (!imitating && source.is_cpu()) log("upload: " + std::string(source.dtype().name()) + " of " + std::to_string(source.dim()));
  if (imitating || !(source.is_cpu() || target.is_cpu())) {
    host_view(target).copy_(host_view(source).clone());
  } else if (!non_blocking || !(source.is_cpu() ? source : target).is_pinned()) {
    host_waits(source.is_cpu() ? "upload" : "download");
    host_view(target).copy_(host_view(source));
  } else if (source.is_cpu()) {
    host_view(target).copy_(source);
  } else {
    const std::lock_guard held(state.lock);
    state.downloads.push_back({target, host_view(source).clone(), current_stream, state.streams[current_stream][current_stream]});
    std::memset(target.data_ptr(), 0xff, target.nbytes());
  }
  return target;
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  return copy_from(source, resize_to(target, source.sizes(), {}), false);
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string name = op.schema().name().substr(std::strlen("aten::"));
  const auto& arguments = op.schema().arguments();
  std::vector<at::Tensor> tensors;
  for (size_t at = 0; at < arguments.size(); ++at) {
    c10::IValue& value = (*stack)[stack->size() - arguments.size() + at];
    if (arguments[at].name() == "generator") value = state.generator;
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (value.isTensorList()) std::ranges::copy(value.toTensorVector(), std::back_inserter(tensors));
  }
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0, name, " got tensors on two devices");
  }
  static const std::set<std::string> kNotDeterministic{"_adaptive_avg_pool2d_backward", "_ctc_loss_backward",
      "nll_loss2d_forward", "upsample_bicubic2d_backward", "upsample_bilinear2d_backward"};
  if (kNotDeterministic.contains(name)) at::Context::alertNotDeterministic(name);
  launch(name, tensors);
  if (name == "_local_scalar_dense" || name == "nonzero" || name == "masked_select" || name == "equal") host_waits(name);
  if (name.starts_with("_fused")) log(name);
  const Imitation imitation;
  at::native::cpu_fallback(op, stack);
}

at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                    c10::IntArrayRef stride, c10::IntArrayRef padding, c10::IntArrayRef dilation, bool transposed,
                    c10::IntArrayRef output_padding, int64_t groups) {
  launch("a convolution", {input, weight});
  log("convolution: " + std::string(input.dtype().name()));
  const Imitation imitation;
  const auto own_bias = bias && bias->defined() ? std::optional(bias->cpu()) : std::nullopt;
  return at::convolution(input.cpu(), weight.cpu(), own_bias, stride, padding, dilation, transposed, output_padding, groups)
      .to(input.device());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolve_backward(
    const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight, c10::IntArrayRef stride,
    c10::IntArrayRef padding, c10::IntArrayRef dilation, bool transposed, c10::IntArrayRef output_padding, int64_t groups,
    std::array<bool, 3> wanted) {
  launch("a convolution's backward pass", {grad, input, weight});
  const Imitation imitation;
  const auto [of_input, of_weight, of_bias] = at::convolution_backward(
      grad.cpu(), input.cpu(), weight.cpu(), grad.size(1), stride, padding, dilation, transposed, output_padding, groups, wanted);
  const auto back = [&](const at::Tensor& tensor) { return tensor.defined() ? tensor.to(input.device()) : tensor; };
  return {back(of_input), back(of_weight), back(of_bias)};
}

// Its schema hides that it changes the running statistics, so the fallback would drop them.
std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& weight, const std::optional<at::Tensor>& bias,
    const std::optional<at::Tensor>& mean, const std::optional<at::Tensor>& variance, bool training, double momentum, double eps) {
  const auto given = [](const std::optional<at::Tensor>& tensor) { return tensor.value_or(at::Tensor()); };
  launch("batch norm", {input, given(weight), given(bias), given(mean), given(variance)});
  const Imitation imitation;
  const auto here = [&](const auto& tensor) { return given(tensor).defined() ? host_view(*tensor) : at::Tensor(); };
  const auto [output, own_mean, own_scale] =
      at::native_batch_norm(input.cpu(), here(weight), here(bias), here(mean), here(variance), training, momentum, eps);
  return {output.to(input.device()), own_mean.to(input.device()), own_scale.to(input.device())};
}

// The CPU has no such kernel.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& of_input, const at::Tensor& of_hidden,
    const at::Tensor& cell, const std::optional<at::Tensor>& input_bias, const std::optional<at::Tensor>& hidden_bias) {
  const auto gates = (of_input + of_hidden + *input_bias + *hidden_bias).chunk(4, 1);
  const at::Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, next};
}

// A c10d back end whose messages go through the store.
struct Post : c10d::Backend {
  using Work = c10::intrusive_ptr<c10d::Work>;
  struct Done : c10d::Work {
    bool wait(std::chrono::milliseconds) override { return true; }
  };
  static constexpr size_t kLongestValue = 4 << 20;
  c10::intrusive_ptr<c10d::Store> store;
  int64_t calls = 0;
  std::atomic<bool> is_aborted = false;

  Post(c10::intrusive_ptr<c10d::Store> store, int rank, int size) : Backend(rank, size), store(std::move(store)) {}

  // Gives `sent[r]` to rank r, and takes `received[r]` from it.
  Work exchange(const std::string& name, const std::vector<at::Tensor>& sent, const std::vector<at::Tensor>& received) {
    log(name + " on stream " + std::to_string(current_stream));
    launch(name, sent);
    launch(name, received);
    const auto in_parts = [&](const at::Tensor& tensor, int from, int to, auto move) {
      TORCH_CHECK(tensor.is_privateuseone() && tensor.is_contiguous(), name, " needs contiguous tensors of the device");
      auto* bytes = static_cast<uint8_t*>(host_view(tensor).data_ptr());
      for (size_t at = 0; at < tensor.nbytes(); at += kLongestValue) {
        move(c10::str(calls, "/", from, "/", to, "/", at), bytes + at, std::min(kLongestValue, tensor.nbytes() - at));
      }
    };
    for (int to = 0; to < size_; ++to) {
      in_parts(sent[to], rank_, to, [&](auto key, auto* bytes, size_t length) { store->set(key, std::vector(bytes, bytes + length)); });
    }
    for (int from = 0; from < size_; ++from) {
      in_parts(received[from], from, rank_, [&](auto key, auto* bytes, size_t length) {
        while (!store->check({key})) {
          // As NCCL does, it then ends without an error, and leaves any values.
          if (is_aborted) return void(std::fill_n(bytes, length, 0x55));
          std::this_thread::sleep_for(std::chrono::microseconds(200));
        }
        const std::vector<uint8_t> value = store->get(key);
        TORCH_CHECK(value.size() == length && store->deleteKey(key), name, " got another length than it expected");
        std::ranges::copy(value, bytes);
      });
    }
    ++calls;
    return c10::make_intrusive<Done>();
  }

  void abort() override { is_aborted = true; }

  Work broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor nothing = tensors[0].narrow(0, 0, 0);
    std::vector received(size_, nothing);
    received[options.rootRank] = tensors[0];
    return exchange("broadcast", std::vector(size_, rank_ == options.rootRank ? tensors[0] : nothing), received);
  }

  Work _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions&) override {
    TORCH_CHECK(output.numel() == input.numel() * size_, "all_gather got a wrong output");
    return exchange("all_gather", std::vector(size_, input), output.split(input.numel()));
  }

  Work alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received, std::vector<int64_t>& sent,
                     const c10d::AllToAllOptions&) override {
    return exchange("all_to_all", input.split_with_sizes(sent), output.split_with_sizes(received));
  }

  Work allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions&) override {
    const at::Tensor all = tensors[0].new_empty({size_, tensors[0].numel()});
    const Work work = exchange("all_reduce", std::vector(size_, tensors[0]), all.unbind());
    tensors[0].copy_(all.sum(0));
    return work;
  }
};

const bool registered = [] {
  const char* name = std::getenv("MOCK_DEVICE_NAME");
  c10::register_privateuse1_backend(name ? name : "mock");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kMock, &device_memory);
  return true;
}();

C10_REGISTER_GUARD_IMPL(PrivateUse1, Driver);

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, kernels) {
  kernels.impl("empty.memory_format", empty);
  kernels.impl("empty_strided", empty_strided);
  kernels.impl("resize_", resize_to);
  kernels.impl("as_strided", at::native::as_strided_tensorimpl);
  kernels.impl("view", at::native::view);
  kernels.impl("_reshape_alias", at::native::_reshape_alias);
  kernels.impl("_has_compatible_shallow_copy_type", [](const at::Tensor&, const at::Tensor&) { return true; });
  kernels.impl("_copy_from", copy_from);
  kernels.impl("_copy_from_and_resize", copy_from_and_resize);
  kernels.impl("native_batch_norm", batch_norm);
  kernels.impl("convolution_overrideable", convolve);
  kernels.impl("convolution_backward_overrideable", convolve_backward);
  if (std::getenv("MOCK_DEVICE_WITHOUT_FUSED")) return;
  for (const char* name : {"_fused_sgd_", "_fused_adam_", "_fused_adamw_"}) {
    kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, kernels) { kernels.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, kernels) { kernels.impl("_thnn_fused_lstm_cell", lstm_cell); }

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, kernels) { kernels.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
}

extern "C" void isotrain_device_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                        c10::intrusive_ptr<c10d::Backend>& backend) {
  backend = c10::make_intrusive<Post>(store, rank, size);
}

// For its Python module, `tests/python/mock_device.py`.
extern "C" void mock_manual_seed(uint64_t seed) { state.generator.set_current_seed(seed); }

// Copies the generator's state from or to `bytes`, which has the size of the CPU generator's.
extern "C" void mock_copy_rng_state(void* bytes, bool sets) {
  const at::Tensor own = state.generator.get_state();
  std::memcpy(sets ? own.data_ptr() : bytes, sets ? bytes : own.data_ptr(), own.nbytes());
  state.generator.set_state(own);
}

// What Ascend's library exports.
namespace torch_npu {
void init_npu(c10::DeviceIndex index) { log("init_npu " + std::to_string(index)); }
}  // namespace torch_npu

namespace c10_npu::option {
void SetOption(const std::string& key, const std::string& value) { log(key + " = " + value); }
}  // namespace c10_npu::option
