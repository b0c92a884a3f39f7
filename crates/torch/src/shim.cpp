// Autograd, storage and autocast.

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/add.h>
#include <c10/core/AutogradState.h>
#include <c10/util/Logging.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/headeronly/version.h>

#include "guarded.h"

static_assert(TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR >= 11 && TORCH_VERSION_MINOR <= 15,
              "isotrain needs libtorch 2.11 to 2.15: run `make setup`, or point LIBTORCH at one");

namespace {

// Keeps a flat buffer alive while a tensor's storage points into it.
struct BufferRef {
  c10::Storage buffer;
  // NumPy keeps a bare pointer to the memory of a tensor that it shares.
  at::DataPtr former;
};

void release_buffer_ref(void* ref) { delete static_cast<BufferRef*>(ref); }

// A Rust closure from a number and two tensors to a tensor. Autograd's graphs share it.
struct Work : torch::CustomClassHolder {
  using Apply = const char* (*)(void*, size_t, const at::Tensor*, const at::Tensor*, at::Tensor**);
  using Release = void (*)(void*);
  Work(void* closure, Apply apply, Release release) : closure(closure, release), apply(apply) {}
  std::unique_ptr<void, Release> closure;
  Apply apply;
};

at::Tensor run(const c10::IValue& work, int64_t number, const at::Tensor& first, const at::Tensor& second) {
  const auto held = c10::static_intrusive_pointer_cast<Work>(work.toCapsule());
  at::Tensor* result = nullptr;
  const char* problem = held->apply(held->closure.get(), number, &first, &second, &result);
  TORCH_CHECK(!problem, problem);
  return *std::unique_ptr<at::Tensor>(result);
}

// A linear map at an even `order`, and its transpose at an odd one.
struct Linear : torch::autograd::Function<Linear> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& input, c10::IValue work, int64_t order) {
    context->saved_data["work"] = work;
    context->saved_data["order"] = order;
    return run(work, order, input, {});
  }

  static torch::autograd::variable_list backward(Context* context, torch::autograd::variable_list grads) {
    return {apply(grads[0], context->saved_data["work"], context->saved_data["order"].toInt() + 1), {}, {}};
  }
};

// The derivative of a trilinear form by its argument number `wanted`, from the other two in order.
struct Trilinear : torch::autograd::Function<Trilinear> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& first, const at::Tensor& second, c10::IValue work,
                            int64_t wanted) {
    context->save_for_backward({first, second});
    context->saved_data["work"] = work;
    context->saved_data["wanted"] = wanted;
    return run(work, wanted, first, second);
  }

  static torch::autograd::variable_list backward(Context* context, torch::autograd::variable_list grads) {
    const int64_t made = context->saved_data["wanted"].toInt();
    auto all = context->get_saved_variables();
    all.insert(all.begin() + made, grads[0]);
    torch::autograd::variable_list results(4);
    for (int64_t given : {0, 1}) {
      const int64_t wanted = given + (given >= made);
      if (context->needs_input_grad(given)) {
        results[given] = apply(all[wanted == 0 ? 1 : 0], all[wanted == 2 ? 1 : 2], context->saved_data["work"], wanted);
      }
    }
    return results;
  }
};

// Tells Rust that a gradient has arrived, after any hook that was there before.
struct Arrival : torch::autograd::PostAccumulateGradHook {
  using Notify = void (*)(const void*, size_t);
  const void* listener;
  size_t index;
  Notify notify;
  std::unique_ptr<PostAccumulateGradHook> earlier;

  void operator()(const at::Tensor& leaf) override {
    if (earlier) (*earlier)(leaf);
    notify(listener, index);
  }
};

}  // namespace

extern "C" {

const void* isotrain_identity(const at::Tensor* tensor) noexcept {
  return tensor->unsafeGetTensorImpl();
}

bool isotrain_is_leaf(const at::Tensor* tensor) noexcept {
  bool leaf = false;
  guarded([&] { leaf = tensor->is_leaf(); });
  return leaf;
}

const char* isotrain_set_grad(const at::Tensor* tensor, const at::Tensor* grad) noexcept {
  return guarded([&] {
    TORCH_CHECK(!grad || (grad->sizes() == tensor->sizes() && grad->dtype() == tensor->dtype() &&
                          grad->device() == tensor->device()),
                "a gradient must have its tensor's shape, type and device");
    tensor->mutable_grad() = grad ? *grad : at::Tensor();
  });
}

const char* isotrain_move_into(const at::Tensor* tensor, const at::Tensor* home) noexcept {
  return guarded([&] {
    TORCH_CHECK(tensor->sizes() == home->sizes() && tensor->dtype() == home->dtype() &&
                    tensor->device() == home->device(),
                "its shape, type or device has changed");
    home->copy_(tensor->variable_data());
    const bool fills_storage = tensor->storage_offset() == 0 && tensor->strides() == home->strides() &&
                               tensor->storage().nbytes() == home->nbytes() &&
                               home->is_non_overlapping_and_dense();
    if (fills_storage && !tensor->storage().is_alias_of(home->storage())) {
      // Changing the storage, not the tensor, takes existing views of the tensor along.
      auto* ref = new BufferRef{home->storage(), {}};
      at::DataPtr former =
          tensor->storage().set_data_ptr(at::DataPtr(home->data_ptr(), ref, release_buffer_ref, home->device()));
      if (!tensor->storage().resizable()) ref->former = std::move(former);
    } else {
      tensor->set_data(*home);
    }
  });
}

const char* isotrain_add_scaled(const at::Tensor* out, const at::Tensor* left, const at::Tensor* right,
                                double scale) noexcept {
  return guarded([&] {
    at::Tensor target = *out;
    at::add_out(target, *left, *right, scale);
  });
}

// Trilinear if there is a `second`. Takes ownership of `closure`. On success the caller owns `*output`.
const char* isotrain_differentiable(const at::Tensor* first, const at::Tensor* second, void* closure,
                                    Work::Apply apply, Work::Release release, at::Tensor** output) noexcept {
  return guarded([&] {
    const auto work = c10::IValue::make_capsule(c10::make_intrusive<Work>(closure, apply, release));
    *output = new at::Tensor(second ? Trilinear::apply(*first, *second, work, int64_t{2})
                                    : Linear::apply(*first, work, int64_t{0}));
  });
}

const char* isotrain_watch_grad(const at::Tensor* leaf, const void* listener, size_t index,
                                Arrival::Notify notify) noexcept {
  return guarded([&] {
    auto& hook = torch::autograd::impl::post_acc_grad_hooks(*leaf);
    auto arrival = std::make_unique<Arrival>();
    arrival->listener = listener;
    arrival->index = index;
    arrival->notify = notify;
    arrival->earlier = std::move(hook);
    hook = std::move(arrival);
  });
}

void isotrain_unwatch_grad(const at::Tensor* leaf) noexcept {
  guarded([&] {
    auto& hook = torch::autograd::impl::post_acc_grad_hooks(*leaf);
    if (auto* arrival = dynamic_cast<Arrival*>(hook.get())) hook = std::move(arrival->earlier);
  });
}

const char* isotrain_libtorch_version() noexcept { return TORCH_VERSION; }

// Turns autocast on for this thread, with `type`, or off if `type` is negative. Gives what it was.
const char* isotrain_set_autocast(int8_t device_type, int type, int* before) noexcept {
  return guarded([&] {
    using namespace at::autocast;
    const auto device = static_cast<at::DeviceType>(device_type);
    *before = is_autocast_enabled(device) ? static_cast<int>(get_autocast_dtype(device)) : -1;
    set_autocast_enabled(device, type >= 0);
    if (type >= 0) set_autocast_dtype(device, static_cast<at::ScalarType>(type));
    // Cached casts of the weights would outlive the next update, and join the shards' graphs.
    clear_cache();
  });
}

void isotrain_clear_autocast_cache() noexcept { at::autocast::clear_cache(); }

// Says whether this thread's backward passes may run on a device's own thread. Gives what it was.
bool isotrain_set_autograd_threads(bool enabled) noexcept {
  auto& state = c10::AutogradState::get_tls_state();
  const bool before = state.get_multithreading_enabled();
  state.set_multithreading_enabled(enabled);
  return before;
}

bool isotrain_cpu_autocasts() noexcept { return at::autocast::is_autocast_enabled(at::kCPU); }

void isotrain_omit_cpp_traces() noexcept {
  c10::SetStackTraceFetcher([] { return std::string(); });
}

}  // extern "C"
