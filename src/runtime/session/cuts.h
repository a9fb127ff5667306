#pragma once

#include <map>
#include <vector>

#include "runtime/session/mode.h"

namespace pullback::runtime {

/// The cells whose derivatives are incomplete, because a chain that leads to them was cut without the user's leave.
/// That is an error only if a derivative is asked of them, so pictures and logs may be computed in any way.
///
/// It follows what each launch may do, not which branches ran. While there is no cut, it costs next to nothing.
class Cuts {
 public:
  void clear() { marks_.clear(); }
  bool empty() const { return marks_.empty(); }

  /// After a launch.
  void follow(const KernelCall& call, Shield shield, MemorySpace& space);
  void follow(const Operation& operation);
  /// `component` is negative for all. Without a `cut`, the cells now have all their derivative.
  void set(const std::shared_ptr<Field>& field, Plane plane, const Box& box, int component, const Cut& cut);
  Cut find(const Field& field, Plane plane, const Box& box, int component = -1);

  /// Calls `visit(field, box, component, cut)` for the values that are affected.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const auto& [key, marks] : marks_) {
      const std::shared_ptr<Field> field = marks.owner.lock();
      for (int component = 0; field && key.second == Plane::Primal && component < std::ssize(marks.parts);
           ++component) {
        for (const Box& box : marks.parts[component].cells.boxes())
          visit(field, box, component, marks.parts[component].cut);
      }
    }
  }

 private:
  struct Part {
    BoxSet cells;
    Cut cut;  ///< The first of those that reach them.
    /// A call with a partner made it, for whose own scratch fields the partner answers.
    bool is_private = false;

    void add(const Box& box, const Cut& cause, bool privately);
  };
  struct Marks {
    std::weak_ptr<Field> owner;
    std::vector<Part> parts;  ///< By component.
  };
  class Launch;

  Marks* look_up(const Field& field, Plane plane);
  Marks& marks_of(const std::shared_ptr<Field>& field, Plane plane);

  std::map<std::pair<const Field*, Plane>, Marks> marks_;
  size_t next_sweep_ = 0;  ///< The size at which those of dropped fields are removed.
};

/// For a number with a derivative that `receiver` was given inside a call with a partner.
Cut describe_hidden_number(const std::string& receiver);

/// Keeps `Cuts` up to date, on top of a tape or forward mode.
class CutMode final : public Mode {
 public:
  CutMode(Cuts& cuts, MemorySpace& space) : cuts_(cuts), space_(space) {}

  void launch(const KernelCall& call) override;
  void operate(Operation operation) override;
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  void begin_call(const CustomCall& call) override;

 private:
  Cut cut_of_call_;  ///< Of the latest call with a partner.
  Cuts& cuts_;
  MemorySpace& space_;
};

}  // namespace pullback::runtime
