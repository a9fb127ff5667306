#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/session/session.h"

namespace pullback::runtime {

/// Follows the cells of fields whose values have a derivative that a later deferred tape cannot carry back to: what an
/// earlier one wrote, and what the front end copied from a graph of its own.
class Leftovers final : public Observer {
 public:
  struct Origin {
    std::string description;
    bool is_settled = false;  ///< Its gradients are complete, so what it left counts as constants.
  };

  /// The leftovers at one moment.
  class Inheritance {
   public:
    /// The name of a field that has an adjoint in such a cell, and the description of its origin.
    std::optional<std::pair<std::string, std::string>> find_dependence(const Adjoints& adjoints) const;
    bool has(const Field& field) const { return entries_.contains(&field.buffer()); }
    /// Of a field that it has: whether the host has written some of the cells since.
    bool is_patched(const Field& field) const { return !entries_.at(&field.buffer()).replaced.empty(); }

   private:
    friend class Leftovers;

    struct Entry {
      std::shared_ptr<const compiler::Buffer> buffer;
      std::shared_ptr<const Origin> origin;
      BoxSet cells;
      std::set<Box> replaced;  ///< Single cells that the host has written since.
    };
    /// By each field's buffer, which identifies it without keeping it alive.
    std::map<const compiler::Buffer*, Entry> entries_;
  };

  /// `is_in_call` says whether the front end is in a function that has deferred tapes, or has turned them off.
  Leftovers(Session& session, std::function<bool()> is_in_call)
      : Observer(session.observers()), session_(session), is_in_call_(std::move(is_in_call)) {}

  void add(const Field& field, const Box& box, const std::shared_ptr<const Origin>& origin);
  /// All that it wrote in fields with a gradient.
  void add(const DeferredTape& deferred, const std::shared_ptr<const Origin>& origin);
  bool has(const Field& field) const { return present_.has(field); }

  Inheritance inherit();
  /// Whether a kernel may have read any since `inherit`.
  bool were_read() const { return were_read_; }
  /// Whether a launch since `inherit` has passed some on to a field that has no gradient to show a dependence by.
  bool lack_gradients() const { return lack_gradients_; }

 private:
  void on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments, bool is_step) override;
  void on_operation(const Operation& operation) override;
  void on_track(const HostRead& read, const NumberPointer& number) override;
  void on_write(const HostWrite& write) override;

  void pass_on(const Program& program);

  const Session& session_;
  std::function<bool()> is_in_call_;
  std::map<std::weak_ptr<KernelCode>, std::vector<std::set<int>>, std::owner_less<>> sources_;
  Inheritance present_;
  bool were_read_ = true;
  bool lack_gradients_ = false;
};

}  // namespace pullback::runtime
