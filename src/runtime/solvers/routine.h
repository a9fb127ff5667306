#pragma once

#include <functional>
#include <map>
#include <variant>
#include <vector>

#include "runtime/solvers/formulas.h"

namespace pullback::runtime {

/// The launches and writes by which a user's function computes one field from another. Once they are listed, a solver
/// can repeat them, and a backward pass need not trust that the function is still what it was.
class Routine {
 public:
  /// Calls `function`, but carries out none of it. Throws `Unsupported` if it looks at what it has computed.
  Routine(Session& session, const Site& site, SharedField operand, SharedField result,
          const std::function<void()>& function);

  /// What it reads, besides its operand and its result.
  std::vector<Operation::Cells> reads() const;
  /// Whether any of that, or any number that it was given, has a derivative or has lost one.
  bool is_varied(Cuts& cuts) const;
  /// Whether it holds copies of tracked numbers or of borrowed memory.
  bool holds_values() const;
  /// The float fields that it writes besides its result.
  std::vector<SharedField> scratch() const;

 private:
  friend class Rehearsal;
  class Listener;

  struct Call {
    std::shared_ptr<Program> program;
    std::vector<Scalar> parameters;
  };
  struct Write {
    Field* field;
    int64_t cell;
    int component;
    std::vector<Scalar> values;
  };
  struct Use {
    SharedField field;
    BoxSet read;
    bool is_written = false;
    SharedField copy;  ///< Of borrowed memory, which no tape can wind back.
  };

  SharedField operand_;
  SharedField result_;
  std::vector<std::variant<Call, Write>> steps_;
  std::map<const Field*, Use> uses_;
  bool takes_numbers_ = false;  ///< Tracked ones.
};

/// The forms of kernels in which only some buffers have gradients.
class Specialisations {
 public:
  const std::shared_ptr<KernelCode>& of(KernelCode& code, const std::vector<bool>& has_gradient);

 private:
  using Forms = std::map<std::vector<bool>, std::shared_ptr<KernelCode>>;
  std::map<std::weak_ptr<KernelCode>, Forms, std::owner_less<>> forms_;
};

/// Runs a routine, and its derivative by its operand, on twins of its fields. So it sees the values that those have
/// when it is made, and changes none of their values, gradients or duals. Its arguments are vectors, as for `Krylov`.
class Rehearsal {
 public:
  Rehearsal(const Routine& routine, Backstage& backstage, Specialisations& specialisations);

  void evaluate(const SharedField& operand, const SharedField& result);
  /// Before the two below, which otherwise take the value that the routine's own operand holds.
  void linearise_at(SharedField point) { point_ = std::move(point); }
  // These two multiply by the Jacobian.
  void multiply(const SharedField& operand, const SharedField& result);
  void multiply_transposed(const SharedField& operand, const SharedField& result);

 private:
  // One set of twins.
  struct Cast {
    std::map<const Field*, SharedField> twins;
    std::vector<std::shared_ptr<Program>> programs;  ///< By step; null for a write.
    std::vector<Runnable*> tasks;                    ///< All of them, each in the form that its races call for.
  };

  void make_twins(Cast& cast, bool has_derivatives);
  void play(Cast& cast, bool has_tangents);
  void record();

  const Routine& routine_;
  Backstage& backstage_;
  Specialisations& specialisations_;
  SharedField point_;
  Cast plain_;
  Cast forward_;
  Cast reverse_;
  std::shared_ptr<Tape> tape_;
};

}  // namespace pullback::runtime
