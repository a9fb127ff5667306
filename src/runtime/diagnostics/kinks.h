// At a kink the derivative is that of the branch taken, which can surprise. Kinks that were hit exactly are found by
// running a launch again with a test at each, so a tape itself pays nothing for them.
#pragma once

#include <map>
#include <set>
#include <string>

#include "runtime/session/session.h"

namespace pullback::runtime {

class KinkFinder {
 public:
  explicit KinkFinder(Device& device) : device_(device) {}

  /// Just before a launch. Fields end as they began.
  void look_ahead(const Program& program, std::span<const Scalar> parameters);
  /// After a tape has ended, in those of these launches whose fields still hold what they read.
  void look_back(const Tape& tape, const std::set<int64_t>& launches,
                 std::span<const std::shared_ptr<Field>> live_fields);

  /// Lines to append to a message. Empty if no kink was hit.
  std::string describe() const;

 private:
  struct Site {
    int flag;  ///< The local that is set when it is hit.
    std::string description;
  };
  struct Probe {
    std::shared_ptr<KernelCode> original;
    std::shared_ptr<KernelCode> code;
    std::vector<Site> sites;
  };
  class Run;

  const Probe& probe_of(KernelCode& code, bool writes_fields);

  Device& device_;
  std::map<std::pair<const KernelCode*, bool>, Probe> probes_;
  std::vector<std::string> hits_;
};

}  // namespace pullback::runtime
