#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// A computation that is no kernel but records on the same tape, such as an operator or a solve. It reads all of its
/// inputs and overwrites all of its outputs, and no field is both. Without `backward` or `linear`, its outputs are
/// constants.
struct Operation {
  struct Cells {
    std::shared_ptr<Field> field;
    Box box;
  };

  std::string name;
  std::vector<std::shared_ptr<Field>> inputs;
  std::vector<std::shared_ptr<Field>> outputs;
  /// May be run again for a checkpoint, and must then give the same bits.
  std::function<void()> forward;
  /// Adds to the gradients of those inputs that have one, given the outputs'. Inputs hold what `forward` saw. The tape
  /// itself zeroes the outputs' gradients if that is needed.
  std::function<void()> backward;
  compiler::SourcePosition position;
  /// In place of `backward`, for one input and one output, if the derivative is a linear map that has no derivative
  /// itself. It overwrites `target` with the product of the map, or of its transpose, and `source`. These may be any
  /// fields that are laid out like the input and the output. Nothing else may read what the operation's input holds.
  std::function<void(Field& source, Field& target, bool transposed)> linear;
  /// What `forward` and `linear` read without a derivative. Both find it as it was at first.
  std::vector<Cells> constants;

  bool has_derivative() const { return backward || linear; }
  /// The product with `linear` as an operation itself, for a mode that differentiates it again.
  Operation product(Field& source, Field& target, bool transposed) const {
    const auto map = [whole = linear, transposed](Field& from, Field& to, bool again) {
      whole(from, to, again != transposed);
    };
    return {.name = name,
            .inputs = {source.shared_from_this()},
            .outputs = {target.shared_from_this()},
            .forward = [map, from = &source, to = &target] { map(*from, *to, false); },
            .position = position,
            .linear = map,
            .constants = constants};
  }
};

}  // namespace pullback::runtime
