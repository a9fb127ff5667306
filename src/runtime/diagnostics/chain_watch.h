#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>

#include "runtime/session/session.h"

namespace pullback::runtime {

/// Follows values with derivatives from launch to launch, in either mode, and warns where their chain is cut.
class ChainWatch final : public Observer {
 public:
  explicit ChainWatch(Session& session) : Observer(session.observers()), session_(session) {}

 private:
  struct Chains {
    bool any_partner = false;  ///< It may carry anything anywhere.
    /// Programs whose launch has nothing new to tell until there is another cut.
    std::unordered_set<std::shared_ptr<Program>> known;
    std::set<std::shared_ptr<Field>> varied;
    /// Float fields without a gradient that were given a varied value, and where. Empty once that has been reported.
    std::map<std::shared_ptr<Field>, std::string> cuts;
  };

  void on_open() override { chains_ = Chains{}; }
  void on_close() override { chains_.reset(); }
  void on_differentiate(const std::shared_ptr<Program>& launched) override;
  void on_operation(const Operation& operation) override;
  void on_call(const CustomCall& call) override;
  void on_backward(const Tape& tape) override;

  void note_varied_write(const std::shared_ptr<Field>& field, const compiler::SourcePosition& position);
  void note_read(const std::shared_ptr<Field>& field, const std::string& reader);

  Session& session_;
  std::optional<Chains> chains_;  ///< While a tape or forward mode is open.
};

}  // namespace pullback::runtime
