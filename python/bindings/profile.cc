// Times what runs without a call from Python, such as a tape's backward pass.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <set>

#include "bindings.h"
#include "runtime/launch/options.h"

namespace pullback::python {
namespace {

using runtime::Options;

// Python uses it within a turn.
class Profile {
 public:
  // A kernel's name, whether it ran in reverse, and the seconds.
  using Row = std::tuple<std::string, bool, double>;

  // The tasks of one kernel count as one launch, until one of them comes again.
  void add(const Options::Timing& timing) {
    if (rows_.empty() || std::get<std::string>(rows_.back()) != timing.kernel ||
        std::get<bool>(rows_.back()) != timing.is_reverse || tasks_.contains(timing.task)) {
      rows_.emplace_back(timing.kernel, timing.is_reverse, 0);
      tasks_.clear();
    }
    tasks_.insert(timing.task);
    std::get<double>(rows_.back()) += timing.seconds;
  }

  std::vector<Row> take() { return std::exchange(rows_, {}); }

 private:
  std::vector<Row> rows_;
  std::set<const void*> tasks_;  // Of the last row.
};

struct HeldProfile {
  explicit HeldProfile(Options& options) {
    options.profile = [shared = profile](const Options::Timing& timing) { shared->add(timing); };
  }

  std::shared_ptr<Profile> profile = std::make_shared<Profile>();
};

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<HeldProfile>(module, "Profile").def(nb::init<Options&>()).def("take", [](HeldProfile& self) {
    return self.profile->take();
  });
}

}  // namespace pullback::python
