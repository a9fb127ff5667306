#include "device/module.h"

#include <array>

#include "core/scope_exit.h"

namespace pullback::device {
namespace {

constexpr int kErrorLogOption = 5;
constexpr int kErrorLogSizeOption = 6;
constexpr int kPtxInput = 1;

}  // namespace

Module::Module(const Context& context, const std::string& ptx, const char* entry, bool apart) : context_(context) {
  const Context::Scope cuda(context);
  std::array<char, 4096> log{};
  std::array options = {kErrorLogOption, kErrorLogSizeOption};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a number in the place of a pointer.
  std::array<void*, 2> values = {log.data(), reinterpret_cast<void*>(log.size() - 1)};
  const auto check = [&](Result result) { cuda.check(result, "compile a kernel", log.data()); };
  void* image = const_cast<char*>(ptx.c_str());
  Handle link = nullptr;
  const ScopeExit drop_link([&] {
    if (link != nullptr) cuda->cuLinkDestroy(link);
  });
  if (apart) {
    size_t bytes = 0;
    check(cuda->cuLinkCreate_v2(options.size(), options.data(), values.data(), &link));
    check(cuda->cuLinkAddData_v2(link, kPtxInput, image, ptx.size() + 1, entry, 0, nullptr, nullptr));
    check(cuda->cuLinkComplete(link, &image, &bytes));
  }
  check(cuda->cuModuleLoadDataEx(&handle_, image, apart ? 0 : options.size(), options.data(), values.data()));
  const Result found = cuda->cuModuleGetFunction(&function_, handle_, entry);
  if (found != kSuccess) cuda->cuModuleUnload(handle_);
  check(found);
}

Module::~Module() {
  context_.clean_up([&](const Driver& cuda) {
    cuda.cuStreamSynchronize(nullptr);
    cuda.cuModuleUnload(handle_);
  });
}

}  // namespace pullback::device
