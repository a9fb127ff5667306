// A script is a function from the contents of its ports, and then its imported numbers, to those of the ports that it
// writes, and then its own numbers. Each derivative of such a function is another:
//
//   reverse   (inputs, a gradient for each output)  ->  a gradient for each input
//   forward   (inputs, a tangent for each input)    ->  a tangent for each output
//
// Each is computed by running the function before it in a mode of its own.
#pragma once

#include <optional>

#include "runtime/replay/port_kernels.h"
#include "runtime/replay/script.h"
#include "runtime/replay/uses.h"

namespace pullback::runtime {

enum class Derivative : uint8_t { Reverse, Forward };

class Replayer {
 public:
  /// Dense arrays, on the host or the device. Null stands for zeros in a derivative, and for an output that is
  /// unwanted.
  using Arrays = std::span<const std::shared_ptr<Field>>;

  struct Request {
    std::vector<Derivative> derivatives;  ///< The first is of the script itself.
    uint64_t draw_offset = 0;
    bool may_differ = false;  ///< As in `Script::Conditions`.
    std::optional<size_t> memory_limit;
  };

  explicit Replayer(Session& session) : session_(session), kernels_(session) {}

  /// No field, and no mode that is open, shows a trace of it afterwards. Throws `Unsupported` if the script says so.
  void run(const Script& script, const Request& request, Arrays inputs, Arrays outputs);

  Uses uses;  ///< For the session's recorders.

 private:
  class Run;

  Session& session_;
  PortKernels kernels_;
};

/// Between a dense array and a box of a field, even in different spaces.
void copy_to_array(const CellCopy& copy, const Field& field, Field& array);
void copy_from_array(const Field& array, const Field& field, const Block& memory, const Box& box);

}  // namespace pullback::runtime
