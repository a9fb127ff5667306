#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "runtime/solvers/formulas.h"
#include "runtime/solvers/pattern.h"
#include "runtime/solvers/routine.h"

namespace pullback::runtime {

/// The right to use a field. When it ends, the field may serve another purpose, if a tape has kept it alive.
class Lease {
 public:
  struct Shelf {
    std::mutex mutex;  ///< A lease may end on any thread.
    std::vector<std::weak_ptr<Field>> fields;
  };

  Lease(SharedField leased, std::shared_ptr<Shelf> shelf) : field(std::move(leased)), shelf_(std::move(shelf)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  const SharedField field;

 private:
  std::shared_ptr<Shelf> shelf_;
};

/// What the solves and sparse matrices of one session share. It keeps no field alive.
class Solvers {
 public:
  explicit Solvers(Session& owner) : session(owner), formulas(owner) {}

  /// A field of one axis, with any contents. A simulation that makes the same matrices at each step thus overwrites the
  /// same few fields, and a tape saves only what it needs of them, within its memory limit.
  std::shared_ptr<const Lease> lease(const std::string& name, Type type, int64_t length, bool has_gradient);
  /// Equal patterns are one object, for the same reason.
  std::shared_ptr<Pattern> intern(Sparsity sparsity);
  /// Whether the open modes have a derivative of it, or know that it has lost one.
  bool is_varied(const View& view) const;

  Session& session;
  Formulas formulas;
  Specialisations specialisations;

 private:
  std::map<std::tuple<std::string, Type, int64_t, bool>, std::shared_ptr<Lease::Shelf>> shelves_;
  std::unordered_multimap<size_t, std::weak_ptr<Pattern>> patterns_;
  size_t next_sweep_ = 0;  ///< The size at which those of dropped fields are removed.
};

}  // namespace pullback::runtime
