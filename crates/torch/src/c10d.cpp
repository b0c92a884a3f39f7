// c10d's TCP store, its Gloo back end, and collectives on any back end.

#include <chrono>
#include <cstdlib>
#include <string>
#include <vector>

// The wheel lacks Gloo's headers, so build.rs makes empty ones. c10d holds these types only through
// pointers, and none of their methods is called from here.
namespace gloo {
struct Context {
  void setTimeout(std::chrono::milliseconds);
};
namespace transport {
class Device;
struct UnboundBuffer {
  virtual ~UnboundBuffer();
};
}  // namespace transport
namespace rendezvous {
struct Store {
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "guarded.h"

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;

struct Message {
  int peer;
  void* bytes;
  int64_t length;
};

constexpr std::chrono::milliseconds kConnectWithin = std::chrono::minutes(1);
// isotrain keeps the time itself, and can say which rank is late.
constexpr std::chrono::milliseconds kForEver = std::chrono::hours(24 * 365);

extern "C" {

// Serves the store if `listener` is a socket, which it then owns. The caller owns `*store`.
const char* isotrain_store_open(const char* host, uint16_t port, int listener, Store** store) noexcept {
  return guarded([&] {
    // Its warnings are about failures that reach the caller anyway, or about names for its own logs.
    if (!std::getenv("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = 2;
    c10d::TCPStoreOptions options{.port = port, .isServer = listener >= 0, .waitWorkers = false, .timeout = kConnectWithin};
    if (listener >= 0) options.masterListenFd = listener;
    *store = new Store(c10::make_intrusive<c10d::TCPStore>(host, options));
  });
}

void isotrain_store_close(Store* store) noexcept { delete store; }

const char* isotrain_store_set(const Store* store, const char* key, const char* value) noexcept {
  return guarded([&] { (*store)->set(key, std::string(value)); });
}

// `*value` is null if there is none, and otherwise valid until the thread's next call.
const char* isotrain_store_get(const Store* store, const char* key, const char** value) noexcept {
  thread_local std::string found;
  return guarded([&] { *value = (*store)->check({key}) ? (found = (*store)->get_to_str(key)).c_str() : nullptr; });
}

// The caller owns `*backend`.
const char* isotrain_gloo_open(const Store* store, const char* prefix, int peer, int count, const char* address,
                               Backend** backend) noexcept {
  using Gloo = c10d::ProcessGroupGloo;
  return guarded([&] {
    const char* chosen = std::getenv("GLOO_SOCKET_IFNAME");
    const std::string interfaces = chosen ? chosen : "";
    const std::string interface = interfaces.substr(0, interfaces.find(','));
    auto options = Gloo::Options::create(kConnectWithin);
    options->threads = 1;
    options->devices = {interface.empty() ? Gloo::createDeviceForHostname(address) : Gloo::createDeviceForInterface(interface)};
    *backend = new Backend(c10::make_intrusive<Gloo>(c10::make_intrusive<c10d::PrefixStore>(prefix, *store), peer, count, options));
  });
}

void isotrain_backend_close(Backend* backend) noexcept { delete backend; }

// The first `receives` of the messages are received, and the others sent.
const char* isotrain_exchange(const Backend* backend, const Message* messages, size_t count, size_t receives) noexcept {
  return guarded([&] {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (size_t at = 0; at < count; ++at) {
      const auto [peer, bytes, length] = messages[at];
      std::vector tensors{at::from_blob(bytes, {length}, at::kByte)};
      works.push_back(at < receives ? (*backend)->recv(tensors, peer, 0) : (*backend)->send(tensors, peer, 0));
    }
    for (const auto& work : works) work->wait(kForEver);
  });
}

// Gloo has no call that ends another thread's waits, but it closes all connections when one wait times out.
const char* isotrain_time_out(const Backend* backend, int peer) noexcept {
  return guarded([&] {
    constexpr int kUnusedTag = 1;
    std::vector tensors{at::empty({1}, at::kByte)};
    (*backend)->recv(tensors, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
  });
}

const char* isotrain_native_sum(const Backend* backend, void* values, int64_t count, int type) noexcept {
  return guarded([&] {
    std::vector tensors{at::from_blob(values, {count}, static_cast<at::ScalarType>(type))};
    c10d::AllreduceOptions options;
    options.timeout = kForEver;
    (*backend)->allreduce(tensors, options)->wait();
  });
}

// `open` is the `isotrain_device_backend` of a library. The caller owns `*backend`.
const char* isotrain_backend_open(void (*open)(const Store&, int, int, Backend&), const Store* store, int rank, int size,
                                  Backend** backend) noexcept {
  return guarded([&] {
    Backend opened;
    open(*store, rank, size, opened);
    TORCH_CHECK(opened, "the library gave no back end");
    *backend = new Backend(opened);
  });
}

const char* isotrain_backend_abort(const Backend* backend) noexcept {
  return guarded([&] { (*backend)->abort(); });
}

const char* isotrain_backend_shut_down(const Backend* backend) noexcept {
  return guarded([&] { (*backend)->shutdown(); });
}

// On a device, `wait` holds up the current stream and not the host.

const char* isotrain_broadcast(const Backend* backend, const at::Tensor* tensor, int root) noexcept {
  return guarded([&] {
    std::vector tensors{*tensor};
    (*backend)->broadcast(tensors, {.rootRank = root})->wait();
  });
}

const char* isotrain_all_gather(const Backend* backend, at::Tensor* output, at::Tensor* input) noexcept {
  return guarded([&] { (*backend)->_allgather_base(*output, *input)->wait(); });
}

// `received` and `sent` have a length for each rank.
const char* isotrain_all_to_all(const Backend* backend, at::Tensor* output, const int64_t* received, at::Tensor* input,
                                const int64_t* sent, size_t ranks) noexcept {
  return guarded([&] {
    std::vector outputs(received, received + ranks), inputs(sent, sent + ranks);
    (*backend)->alltoall_base(*output, *input, outputs, inputs)->wait();
  });
}

const char* isotrain_all_sum(const Backend* backend, const at::Tensor* tensor) noexcept {
  return guarded([&] {
    std::vector tensors{*tensor};
    (*backend)->allreduce(tensors)->wait();
  });
}

}  // extern "C"
