#include "cli/aclnn.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "acl/acl.h"
#include "acl/runtime/data_types.h"
#include "cli/problem.h"
#include "core/fail.h"

namespace pullback::cli {
namespace {

template <class Exception = Error>
void require_success(int status) {
  if (status == ACL_SUCCESS) return;
  const char* messages = aclGetRecentErrMsg();
  const std::string text = messages != nullptr ? messages : fmt::format("error {}", status);
  throw Exception(text.substr(0, text.find('\n')));
}

aclDataType data_type_of(DType dtype) {
  return std::ranges::find(acl::kDataTypes, dtype, &acl::DataTypeFacts::dtype)->type;
}

// Undoes a series of calls, the last first.
class Cleanup {
 public:
  Cleanup() = default;
  Cleanup(const Cleanup&) = delete;
  Cleanup& operator=(const Cleanup&) = delete;
  ~Cleanup() {
    for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  }

  void add(std::function<void()> step) { steps_.push_back(std::move(step)); }

  template <class Handle, class Destroy>
  Handle* own(Handle* handle, Destroy destroy) {
    if (handle == nullptr) require_success(ACL_ERROR_FAILURE);
    add([=] { destroy(handle); });
    return handle;
  }

 private:
  std::vector<std::function<void()>> steps_;
};

class EntryRunner : public Runner {
 public:
  EntryRunner(const Phases& phases, Problem& problem) : second_(phases.second) {
    open_stream();
    const std::vector<Parameter>& parameters = problem.callee().parameters;
    std::vector<CArgument> arguments(parameters.size());
    std::ranges::transform(parameters, arguments.begin(), [&](const Parameter& it) { return convert(problem, it); });
    arguments.insert(arguments.end(), {{&workspace_size_}, {static_cast<void*>(&executor_)}});
    // The tensors have no data yet, so a call that is refused allocates nothing.
    require_success<Refused>(phases.first(arguments));
    require_success(aclSetAclOpExecutorRepeatable(cleanup_.own(executor_, aclDestroyAclOpExecutor)));

    problem.allocate(/*copies=*/2, workspace_size_);
    workspace_ = allocate(workspace_size_);
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (!parameters[i].is_tensor() || arguments[i].pointer == nullptr) continue;
      const Memory& host = problem.buffer(parameters[i].name).memory;
      void* device = allocate(host.size());
      require_success(aclSetRawTensorAddr(arguments[i].as<aclTensor*>(), device));
      require_success(aclrtMemcpy(device, host.size(), host.data(), host.size(), ACL_MEMCPY_HOST_TO_DEVICE));
      if (parameters[i].kind == Kind::Output) outputs_.emplace_back(&host, device);
    }
  }

  void run() override {
    require_success<Refused>(second_(workspace_, workspace_size_, executor_, stream_));
    require_success(aclrtSynchronizeStream(stream_));
  }

  void fetch() override {
    for (const auto& [host, device] : outputs_) {
      require_success(aclrtMemcpy(host->data(), host->size(), device, host->size(), ACL_MEMCPY_DEVICE_TO_HOST));
    }
  }

 private:
  void open_stream() {
    // On this thread, a call shares its workers with the copies that it is timed against.
    setenv("ASCEND_LAUNCH_BLOCKING", "1", 1);
    // Another runner may be alive, and then it finalises.
    if (aclInit(nullptr) == ACL_SUCCESS) cleanup_.add(aclFinalize);
    require_success(aclrtSetDevice(0));
    cleanup_.add([] { aclrtResetDevice(0); });
    require_success(aclrtCreateStream(&stream_));
    cleanup_.own(stream_, aclrtDestroyStream);
  }

  void* allocate(size_t bytes) {
    if (bytes == 0) return nullptr;
    void* block = nullptr;
    require_success(aclrtMalloc(&block, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    return cleanup_.own(block, aclrtFree);
  }

  CArgument convert(const Problem& problem, const Parameter& parameter) {
    const std::string& name = parameter.name;
    if (!problem.has(name)) return {};
    switch (parameter.kind) {
      case Kind::Integer: return {.integer = problem.integer(name)};
      case Kind::Real: return {.real = problem.real(name)};
      case Kind::Flag: return {.integer = problem.get<bool>(name) ? 1 : 0};
      case Kind::Integers: {
        const Shape values = problem.integers(name);
        return {cleanup_.own(aclCreateIntArray(values.data(), values.size()), aclDestroyIntArray)};
      }
      case Kind::Scalar: {
        const Tensor scalar = problem.tensor(name);
        return {cleanup_.own(aclCreateScalar(scalar.data, data_type_of(scalar.dtype)), aclDestroyScalar)};
      }
      default: {
        const Buffer& buffer = problem.buffer(name);
        const Tensor& view = buffer.view;
        const bool is_dense = view.strides.empty();
        return {cleanup_.own(aclCreateTensor(view.shape.data(), view.shape.size(), data_type_of(view.dtype),
                                             is_dense ? nullptr : view.strides.data(), is_dense ? 0 : buffer.origin(),
                                             ACL_FORMAT_ND, nullptr, 0, nullptr),
                             aclDestroyTensor)};
      }
    }
  }

  Cleanup cleanup_;
  decltype(Phases::second) second_;
  aclrtStream stream_ = nullptr;
  aclOpExecutor* executor_ = nullptr;
  uint64_t workspace_size_ = 0;
  void* workspace_ = nullptr;
  std::vector<std::pair<const Memory*, void*>> outputs_;
};

}  // namespace

Operator entry_point(std::string name, Phases phases, Description description) {
  const std::vector<Kind> expected = phases.kinds;
  Operator entry(std::move(name), std::move(description), [phases = std::move(phases)](Problem& problem) {
    return std::make_unique<EntryRunner>(phases, problem);
  });
  // Two more take the workspace's size and the executor.
  std::vector<Kind> kinds(entry.parameters.size() + 2, Kind::Input);
  std::ranges::transform(entry.parameters, kinds.begin(),
                         [](const Parameter& it) { return it.is_tensor() ? Kind::Input : it.kind; });
  if (kinds != expected) fail<InternalError>("the signature of {} does not match its prototype", entry.name);
  return entry;
}

}  // namespace pullback::cli
