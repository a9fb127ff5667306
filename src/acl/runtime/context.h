// Contexts own streams, and each thread has at most one current context.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "acl/runtime/stream.h"

namespace pullback::acl {

struct Context {
  static constexpr HandleKind kKind = HandleKind::Context;

  int32_t device;
  bool is_default;  ///< Made by aclrtSetDevice, and ended by aclrtResetDevice alone.
  aclrtContext handle = nullptr;
  aclrtStream default_stream = nullptr;
};

/// Refuses if the calling thread has none. Before set-up that is a misuse, unless the call `only_asks`: that is how a
/// library finds out whether its host has set a device.
std::shared_ptr<const Context> current_context(bool only_asks = false);

/// The device that a thread without a context is given, if any.
void set_fallback_device(std::optional<int32_t> device);

aclrtStream add_stream(const Context& context);

/// The stream that a call's `stream` argument means. It must belong to the current context.
std::shared_ptr<Stream> find_stream(aclrtStream stream);

}  // namespace pullback::acl
