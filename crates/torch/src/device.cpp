// Devices of any type, through the interfaces that CUDA and the vendors' plug-ins all implement.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <set>

#include "guarded.h"

static_assert(int(at::kCPU) == 0 && int(at::kCUDA) == 1 && int(at::kMPS) == 13 && int(at::kPrivateUse1) == 20);

struct Place {
  int8_t type;
  int8_t index;
  c10::DeviceType kind() const { return static_cast<c10::DeviceType>(type); }
  c10::Device get() const { return {kind(), index}; }
};

namespace {

const c10::impl::DeviceGuardImplInterface& driver(Place place) { return *c10::impl::getDeviceGuardImpl(place.kind()); }

// Always the same for one purpose, since the allocator keeps freed memory by stream.
c10::Stream side_stream(Place place, int lane) {
  static std::mutex lock;
  static std::map<std::tuple<int, int, int>, c10::Stream> streams;
  const std::lock_guard held(lock);
  const std::tuple key{place.type, place.index, lane};
  if (!streams.contains(key)) streams.emplace(key, driver(place).getStreamFromGlobalPool(place.get()));
  return streams.at(key);
}

at::Tensor pinned_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(true), tensor.suggest_memory_format());
}

// Python shows a warning once, and libtorch alone would at every step.
struct WarnOnce : c10::WarningHandler {
  std::set<std::string> seen;
  void process(const c10::Warning& warning) override {
    // cuDNN then copies the weights, and a tch model can do nothing about it.
    if (warning.msg().starts_with("RNN module weights are not part of")) return;
    if (seen.insert(warning.msg()).second) c10::WarningHandler::process(warning);
  }
};

// Column `at` of a table of tensors.
std::vector<at::Tensor> column(const at::Tensor* const* table, size_t rows, size_t columns, size_t at) {
  std::vector<at::Tensor> tensors;
  for (size_t row = 0; row < rows && at < columns; ++row) tensors.push_back(*table[row * columns + at]);
  return tensors;
}

std::optional<at::Tensor> maybe(const at::Tensor* tensor) { return tensor ? std::optional(*tensor) : std::nullopt; }

}  // namespace

extern "C" {

Place isotrain_device_of(const at::Tensor* tensor) noexcept {
  const c10::Device device = tensor->defined() ? tensor->device() : at::kCPU;
  return {static_cast<int8_t>(device.type()), device.is_cpu() ? int8_t{-1} : device.index()};
}

// Valid until the thread's next call.
const char* isotrain_device_kind(Place place) noexcept {
  thread_local std::string name;
  guarded([&] { name = c10::DeviceTypeName(place.kind(), true); });
  return name.c_str();
}

int isotrain_device_count(Place place) noexcept {
  return c10::impl::hasDeviceGuardImpl(place.kind()) ? driver(place).deviceCount() : 0;
}

const char* isotrain_libtorch_file() noexcept {
  Dl_info found{};
  return dladdr(reinterpret_cast<void*>(&at::globalContext), &found) ? found.dli_fname : "";
}

// An exception cannot leave a library's initialiser through the loader, so it ends the process with its message.
const char* isotrain_load_plugin(const char* path) noexcept {
  thread_local const char* loading = nullptr;
  static const std::terminate_handler usual = std::set_terminate([] {
    if (const auto thrown = std::current_exception(); loading && thrown) {
      const char* message = guarded([&] { std::rethrow_exception(thrown); });
      std::fprintf(stderr, "error: cannot load the device plug-in %s: %.*s\n", loading,
                   static_cast<int>(std::strcspn(message, "\n")), message);
      std::_Exit(2);
    }
    usual();
  });
  return guarded([&] {
    loading = path;
    const void* library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    loading = nullptr;
    if (!library) throw std::runtime_error(dlerror());
  });
}

// The first look at these hooks is final, so it must come after their library is loaded.
bool isotrain_cuda_is_usable() noexcept { return at::detail::getCUDAHooks().isBuilt(); }

const char* isotrain_device_use(Place place) noexcept {
  return guarded([&] {
    at::globalContext().lazyInitDevice(place.kind());
    driver(place).setDevice(place.get());
    thread_local auto* warn_once = new WarnOnce;
    c10::WarningUtils::set_warning_handler(warn_once);
  });
}

// Compiling each operator for each shape, as Ascend does by default, is slow for changing shapes.
const char* isotrain_start_ascend(void (*init)(c10::DeviceIndex), void (*set_option)(const std::string&, const std::string&),
                                  int8_t index) noexcept {
  return guarded([&] {
    init(index);
    set_option("jitCompile", "disable");
  });
}

const char* isotrain_device_seed(Place place, uint64_t seed) noexcept {
  return guarded([&] {
    at::Generator generator = at::globalContext().defaultGenerator(place.get());
    const std::lock_guard held(generator.mutex());
    generator.set_current_seed(seed);
  });
}

const char* isotrain_set_generator_state(Place place, const at::Tensor* state) noexcept {
  return guarded([&] {
    at::Generator generator = at::globalContext().defaultGenerator(place.get());
    const std::lock_guard held(generator.mutex());
    generator.set_state(*state);
  });
}

void isotrain_choose_kernels(bool deterministic) noexcept {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
  context.setDeterministicCuDNN(deterministic);
  context.setBenchmarkCuDNN(!deterministic);
}

// The functions below give the caller what they put in `*out`.

const char* isotrain_generator_state(Place place, at::Tensor** out) noexcept {
  return guarded([&] {
    at::Generator generator = at::globalContext().defaultGenerator(place.get());
    const std::lock_guard held(generator.mutex());
    *out = new at::Tensor(generator.get_state());
  });
}

// If `pinned`, it is host memory that `place` can copy from while the host goes on.
const char* isotrain_empty(Place place, const int64_t* shape, size_t dimensions, int type, bool pinned,
                           at::Tensor** out) noexcept {
  return guarded([&] {
    const c10::DeviceGuard device(place.get());
    const auto options = at::dtype(static_cast<at::ScalarType>(type));
    *out = new at::Tensor(at::empty({shape, dimensions}, pinned ? options.pinned_memory(true) : options.device(place.get())));
  });
}

const char* isotrain_place(const at::Tensor* tensor, Place place, bool has_streams, at::Tensor** out) noexcept {
  return guarded([&] {
    if (!has_streams || !tensor->is_cpu() || tensor->requires_grad() || tensor->layout() != at::kStrided) {
      *out = new at::Tensor(tensor->to(place.get(), tensor->scalar_type()));
      return;
    }
    const c10::DeviceGuard device(place.get());
    const at::Tensor source = tensor->is_pinned() ? *tensor : pinned_like(*tensor).copy_(*tensor);
    const c10::Stream compute = driver(place).getStream(place.get());
    const c10::StreamGuard copying(side_stream(place, 0));
    const at::Tensor copy = source.to(place.get(), source.scalar_type(), /*non_blocking=*/true);
    c10::Event copied(place.kind());
    copied.record(copying.current_stream());
    copied.block(compute);
    driver(place).recordDataPtrOnStream(copy.storage().data_ptr(), compute);
    *out = new at::Tensor(copy);
  });
}

// The values arrive once the current stream gets there.
const char* isotrain_start_reading(const at::Tensor* tensor, at::Tensor** out) noexcept {
  return guarded([&] {
    const c10::DeviceGuard device(tensor->device());
    *out = new at::Tensor(pinned_like(*tensor).copy_(tensor->detach(), /*non_blocking=*/true));
  });
}

const char* isotrain_mark(Place place, c10::Event** out) noexcept {
  return guarded([&] {
    auto event = std::make_unique<c10::Event>(place.kind());
    event->record(driver(place).getStream(place.get()));
    *out = event.release();
  });
}

const char* isotrain_mark_wait(const c10::Event* event, Place place, bool on_host) noexcept {
  return guarded([&] { on_host ? event->synchronize() : event->block(driver(place).getStream(place.get())); });
}

void isotrain_mark_free(c10::Event* event) noexcept { delete event; }

const char* isotrain_side_stream_enter(Place place, c10::StreamGuard** out) noexcept {
  return guarded([&] { *out = new c10::StreamGuard(side_stream(place, 1)); });
}

void isotrain_side_stream_leave(c10::StreamGuard* guard) noexcept { delete guard; }

// Not counting a fallback, which would copy everything to the CPU.
bool isotrain_has_kernel(Place place, const char* name) noexcept {
  bool found = false;
  guarded([&] {
    const auto key = c10::computeDispatchKey(at::kFloat, at::kStrided, place.get());
    found = c10::Dispatcher::singleton().findSchemaOrThrow(name, "").hasKernelForDispatchKey(key);
  });
  return found;
}

const char* isotrain_fused_sgd(const at::Tensor* const* table, size_t rows, size_t columns, const at::Tensor* hold,
                               double lr, double momentum, double decay, bool nesterov) noexcept {
  return guarded([&] {
    const auto part = [&](size_t at) { return column(table, rows, columns, at); };
    at::_fused_sgd_(part(0), part(1), part(2), decay, momentum, lr, 0, nesterov, false, false, {}, maybe(hold));
  });
}

const char* isotrain_fused_adam(const at::Tensor* const* table, size_t rows, const at::Tensor* hold, double lr,
                                double beta1, double beta2, double eps, double decay, bool decoupled) noexcept {
  return guarded([&] {
    const auto part = [&](size_t at) { return column(table, rows, 5, at); };
    if (decoupled) {
      at::_fused_adamw_(part(0), part(1), part(2), part(3), {}, part(4), lr, beta1, beta2, decay, eps, false, false, {}, maybe(hold));
    } else {
      at::_fused_adam_(part(0), part(1), part(2), part(3), {}, part(4), lr, beta1, beta2, decay, eps, false, false, {}, maybe(hold));
    }
  });
}

}  // extern "C"
