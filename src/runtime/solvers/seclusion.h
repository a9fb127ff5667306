#pragma once

#include <functional>
#include <vector>

#include "runtime/solvers/formulas.h"

namespace pullback::runtime {

struct Change {
  SharedField field;
  std::vector<std::byte> contents;  ///< As for `Field::copy_in`.
};

/// Calls `work` as if no mode were open, and then undoes all that it did. Gives what it had left in the values of
/// fields.
std::vector<Change> run_secluded(Session& session, const std::function<void()>& work);

/// Writes it for the modes to see, and makes it an error for a derivative to depend on it.
void publish(Session& session, const Site& site, const Change& change);

}  // namespace pullback::runtime
