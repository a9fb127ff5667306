#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <unordered_set>

#include "runtime/launch/warnings.h"
#include "runtime/programs/operation.h"
#include "runtime/programs/program.h"

namespace pullback::runtime {

/// Follows values with derivatives from launch to launch, in either mode, and warns where their chain is cut.
class ChainWatch {
 public:
  explicit ChainWatch(Warnings& warnings) : warnings_(warnings) {}

  void note_launch(const std::shared_ptr<Program>& launched);
  /// A call with a custom gradient, which may carry anything anywhere.
  void note_custom_call(bool has_partner);
  void note_operation(const Operation& operation);
  void note_host_read(const Field& field, int64_t cell, int component) { host_reads_.emplace(&field, cell, component); }
  bool has_host_read(const Field& field, int64_t cell, int component) const {
    return host_reads_.contains({&field, cell, component});
  }
  /// Whether the host has read this number since the last launch, as in `loss[None] += c`. Its derivative then passes
  /// through the write, as it does in Taichi, with a warning.
  bool is_host_update(const Field& field, int64_t cell, int component);

  /// Whether anything has computed `field` from a field with a gradient.
  bool received_varied(const std::shared_ptr<Field>& field) const { return any_partner_ || varied_.contains(field); }
  bool any_launch() const { return any_launch_; }

 private:
  void begin_launch();
  void note_varied_write(const std::shared_ptr<Field>& field, const compiler::SourcePosition& position);
  void note_read(const std::shared_ptr<Field>& field, const std::string& reader);

  Warnings& warnings_;
  bool any_launch_ = false;
  bool any_partner_ = false;
  /// Programs whose launch has nothing new to tell until there is another cut.
  std::unordered_set<std::shared_ptr<Program>> known_;
  std::set<std::shared_ptr<Field>> varied_;
  /// Float fields without a gradient that were given a varied value, and where. Empty once that has been reported.
  std::map<std::shared_ptr<Field>, std::string> cuts_;
  std::set<std::tuple<const Field*, int64_t, int>> host_reads_;
};

}  // namespace pullback::runtime
