// The state of the simulated driver, and what every call does first. One lock guards all of it. A wait gives that lock
// up between slices of work, so a kernel that never ends does not block other threads.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <unordered_map>

#include "cuda_api.h"
#include "driver/queue.h"
#include "machine/error.h"
#include "machine/random.h"
#include "machine/warp.h"
#include "ptx/module.h"

namespace pullback::simulator {

uintptr_t new_handle();

template <class Handle, class T>
class Table {
 public:
  Handle add(T value) {
    const Handle handle{new_handle()};
    entries_.emplace(handle, std::move(value));
    return handle;
  }

  T& at(Handle handle) {
    const auto found = entries_.find(handle);
    require(found != entries_.end(), CUDA_ERROR_INVALID_HANDLE);
    return found->second;
  }

  void remove(Handle handle) { require(entries_.erase(handle) == 1, CUDA_ERROR_INVALID_HANDLE); }

 private:
  std::unordered_map<Handle, T> entries_;
};

struct LoadedKernel {
  std::shared_ptr<const Program> program;
  const Kernel* kernel;
};

struct LoadedModule {
  std::shared_ptr<Program> program;
  std::unordered_map<std::string, CUfunction> functions;
};

// A buffer of the caller's, and the place among the options' values that receives the length of the message.
struct ErrorLog {
  char* buffer = nullptr;
  size_t capacity = 0;
  void** length = nullptr;
};

struct Link {
  ErrorLog log;
  std::string text;
  std::string image;
};

struct Event {
  bool timed = true;
  Mark mark;
  std::shared_ptr<int64_t> time;  // Null until it is recorded.
};

struct Graph {
  struct Node {
    Launch launch;
    size_t dependencies = 0;
    std::vector<size_t> dependents;
  };

  std::vector<Node> nodes;
  std::unordered_map<CUgraphNode, size_t> indices;
  Mark last_launch;  // An executable never overlaps itself, whichever streams it is on.
};

// A device's primary context, from its first retain to its last release.
struct Context {
  explicit Context(int device) : memory(device) {}
  ~Context() { queue.abandon(); }  // Streams that wait for each other would keep each other alive.

  const std::shared_ptr<Stream>& stream(CUstream handle) {
    return handle == CUstream{} || handle == CU_STREAM_LEGACY ? queue.legacy() : streams.at(handle);
  }

  int references = 0;
  CUresult fault = CUDA_SUCCESS;
  int non_blocking_streams = 0;
  Memory memory;
  Queue queue;
  Table<CUmodule, LoadedModule> modules;
  Table<CUfunction, LoadedKernel> kernels;
  Table<CUlinkState, Link> links;
  Table<CUstream, std::shared_ptr<Stream>> streams;
  Table<CUevent, Event> events;
  Table<CUgraph, Graph> graphs;
  Table<CUgraphNode, CUgraph> nodes;
  Table<CUgraphExec, Graph> executables;
};

struct Settings {
  int64_t memory = int64_t{8} << 30;
  int devices = 1;
  Target target;
  std::string dump_folder;
  // Counts down to the allocation that fails. With `keep_failing` it stays at 1.
  int64_t allocations_to_failure = 0;
  bool keep_failing = false;
};

struct Counters {
  int64_t launch_calls = 0;
  int64_t graph_launches = 0;
  int64_t graph_instantiations = 0;
  int64_t node_updates = 0;
  int64_t kernels_run = 0;
  int64_t warp_instructions = 0;
  int64_t waits = 0;
  int64_t copies_to_host = 0;
  int64_t copies_to_device = 0;
  int64_t module_loads = 0;
  int64_t links = 0;
  int64_t most_threads = 0;
};

struct Driver {
  std::mutex mutex;
  std::atomic<int> callers_at_lock = 0;
  bool initialised = false;
  bool forked = false;
  Settings settings;
  Counters counters;
  Random random{0};
  std::array<std::shared_ptr<Context>, kMaxDevices> contexts;
};

Driver& driver();

// Reads PULLBACK_SIMULATOR_*. Throws for a value that makes no sense.
void read_environment();
int driver_version();

// The calling thread's stack of contexts. It needs no destructor, so calls still work while the thread exits.
struct ContextStack {
  std::array<CUcontext, 256> entries;
  size_t size;
};
ContextStack& context_stack();

// A primary context keeps its handle when it is released and retained again.
inline CUcontext context_handle(CUdevice device) { return CUcontext{uintptr_t{0x100} * (device + 1)}; }
CUdevice device_of(CUcontext context);
CUdevice current_device();

// Holds the lock for one call.
class Call {
 public:
  Call();

  // The calling thread's context. Throws if there is none, or if a kernel has ruined it.
  Context& context();
  // Runs one slice of work, and returns whether all the marks have been reached.
  bool poll(const Marks& marks);
  void wait(const Marks& marks);
  // Waits for an operation that this call has just added. That counts as a wait only if other work is ahead of it.
  void finish(const Mark& mark);

 private:
  bool run_slice(const Marks& marks);
  void run_until(const Marks& marks);

  std::unique_lock<std::mutex> lock_;
  std::shared_ptr<Context> context_;
};

// Runs `body`, and turns what it throws into a result.
template <class Body>
CUresult guarded(const Body& body) {
  try {
    Call call;
    body(call);
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    return error.code;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

template <class Body>
CUresult when_initialised(const Body& body) {
  return guarded([&](Call& call) {
    require(driver().initialised && !driver().forked, CUDA_ERROR_NOT_INITIALIZED);
    body(call);
  });
}

template <class Body>
CUresult in_context(const Body& body) {
  return when_initialised([&](Call& call) { body(call.context(), call); });
}

// Where a result goes.
template <class T>
T& out(T* pointer) {
  require(pointer != nullptr);
  return *pointer;
}

}  // namespace pullback::simulator
