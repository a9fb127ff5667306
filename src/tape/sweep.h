#pragma once

#include <map>
#include <unordered_map>

#include "tape/launcher.h"
#include "tape/steps.h"

namespace pullback::tape {

/// What a tape knows of one field.
struct History {
  BoxSet touched;            ///< By any step so far.
  BoxSet needed;             ///< What the reverse of some step will read.
  bool overwritten = false;  ///< Whether a store may have followed another access to its cell.
};

using Histories = std::unordered_map<Field*, History>;

/// Carries gradients back through steps. It owns the fields' shadow planes while it lives.
class Sweep {
 public:
  Sweep(Launcher& launcher, const Histories& histories, bool retain_grad);
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;
  ~Sweep();

  void reverse(const Step& step);
  /// After the first step: shows the gradients of computed values where the value on entry was never read.
  void finish();

 private:
  compiler::StoreRule rule_for(Field& field) const;
  void reverse(const TaskStep& step);
  void reverse(const HostStep& step);
  void reverse(const Operation& operation);
  void reverse_store(Field& field, const Box& box, int component) const;

  Launcher& launcher_;
  const Histories& histories_;
  bool retain_grad_;
  std::unordered_map<const Program*, std::vector<compiler::StoreRule>> rules_;
};

}  // namespace pullback::tape
