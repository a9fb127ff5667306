#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "compiler/autodiff/reverse.h"
#include "runtime/launch/races/race_guard.h"
#include "runtime/launch/runnable.h"
#include "runtime/programs/flat_code.h"
#include "runtime/programs/flows.h"

namespace pullback::runtime {

class HandReverse;
class Reserver;

/// What a tape needs to know about one task.
struct TapedForm {
  compiler::Task task;  ///< What reverses are made from.
  Runnable* forward;    ///< The plain task, unless `own_forward` is needed.
  std::unique_ptr<Runnable> own_forward;
  std::unique_ptr<Runnable> widest_reverse;  ///< Never run: its loads are those that the tape must keep valid.
  /// Then a load may be there for its derivative alone, so that `forward` lacks it.
  bool has_grafts = false;
  /// Pairs of footprints of `forward`: an access, and a store that may follow it on the same element.
  std::vector<std::pair<int, int>> possible_overwrites;
  std::map<std::pair<std::vector<compiler::StoreRule>, compiler::LongLoops>, std::unique_ptr<Runnable>> reverses;
};

/// A lowered kernel, with each form of each task made when it is first needed.
class KernelCode : public std::enable_shared_from_this<KernelCode> {
 public:
  /// `kernel` is lowered.
  KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel, OnRace on_race);
  /// One of the runtime's own, whose loops cannot race.
  KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel);
  /// Another form of `original`, with the same tasks. It races where that does.
  KernelCode(const KernelCode& original, compiler::Kernel kernel);
  KernelCode(const KernelCode&) = delete;
  KernelCode& operator=(const KernelCode&) = delete;
  ~KernelCode();

  const std::shared_ptr<compiler::Backend>& backend() const { return backend_; }
  const compiler::Kernel& kernel() const { return kernel_; }
  const compiler::Signature& signature() const { return kernel_.signature; }
  size_t task_count() const { return kernel_.tasks.size(); }
  /// The tasks in which the kernel itself writes gradients.
  const std::vector<size_t>& seeding_tasks() const { return seeding_tasks_; }
  /// The derivatives that the kernel itself reads or writes, and whether it gives any a value that has one in turn.
  const std::vector<compiler::FlatPlane>& used_planes() const { return used_planes_; }
  bool varies_planes() const { return varies_planes_; }
  /// The fields whose values it may change, by buffer.
  const std::vector<int>& written_buffers() const { return written_buffers_; }
  /// The float fields that it gives values with a derivative, by buffer.
  const std::vector<int>& varied_buffers() const { return varied_buffers_; }
  /// Whether it writes anything that is made of the bits of a float with a derivative.
  bool writes_float_bits() const { return writes_float_bits_; }

  /// Of the array that holds its locals, with a `Scalar` for each buffer. Zero if it has none.
  size_t local_bytes() const { return local_bytes_; }
  /// Waits for the device if a bound is one of the `locals`.
  Range range_of(size_t task, std::span<const Scalar> parameters, MemorySpace& space, std::byte* locals) const;
  /// Whether this launch of a task races, so that it must be that of `in_order`. See `RaceGuard`.
  bool needs_order(size_t task, Device& device, const Launch& launch, Scrutiny scrutiny) {
    if (!guards_[task]) return false;
    Launch original = launch;
    original.fields = launch.fields.first(guarded_buffers_);
    return guards_[task]->needs_order(device, original, scrutiny);
  }
  /// Runs a task outside any tape, in whichever form its races call for.
  void run(size_t task, Device& device, const Launch& launch, Scrutiny scrutiny);
  Runnable& plain(size_t task);
  TapedForm& taped(size_t task);
  Runnable& reverse(size_t task, const std::vector<compiler::StoreRule>& rules,
                    compiler::LongLoops long_loops = compiler::LongLoops::Saved);
  HandReverse& hand_reverse();
  Flows& flows(size_t task);
  /// The same kernel with the checks of `add_access_checks`.
  const std::shared_ptr<KernelCode>& validating();
  /// The kernel that also carries derivatives forward, through the duals.
  const std::shared_ptr<KernelCode>& tangent();
  /// The same kernel, in which the iterations of that task run one after another.
  const std::shared_ptr<KernelCode>& in_order(size_t task);
  /// As `track_parameters` and `keep_only_cuts`.
  const std::shared_ptr<KernelCode>& tracking(const std::vector<int>& parameters);
  const std::shared_ptr<KernelCode>& with_only_cuts(const std::vector<bool>& cutting);
  /// As `clear_gradients_on_deactivation`, and the buffers that it concerns.
  const std::shared_ptr<KernelCode>& clearing();
  const std::vector<int>& deactivated_buffers() const { return deactivated_buffers_; }
  /// As `flatten_planes`, and perhaps `expose_locals`.
  const FlatCode& flat(bool exposes_locals);
  /// As `flatten_task`, for what `finish` gave.
  static const FlatCode& flat_form_of(const Runnable& runnable);

  /// For a task that is made from one of this kernel's: as it is, and ready to run.
  std::unique_ptr<Runnable> analyse(compiler::Task task, Runnable::Boxes boxes = Runnable::Boxes::Joined);
  std::unique_ptr<Runnable> finish(compiler::Task task);

  /// Null unless a task may need pages of a sparse field.
  std::shared_ptr<Reserver> reserver;

 private:
  struct Forms {
    std::unique_ptr<Runnable> plain;
    std::unique_ptr<Runnable> native;  ///< Other forms of the kernel have none.
    std::unique_ptr<TapedForm> taped;
    std::unique_ptr<Flows> flows;
    std::shared_ptr<KernelCode> in_order;
  };

  template <class Change>
  const std::shared_ptr<KernelCode>& derive(std::shared_ptr<KernelCode>& place, const Change& change);

  std::shared_ptr<compiler::Backend> backend_;
  compiler::Kernel kernel_;
  size_t local_bytes_ = 0;
  std::vector<size_t> seeding_tasks_;
  std::vector<int> written_buffers_;
  std::vector<int> varied_buffers_;
  std::vector<int> deactivated_buffers_;
  bool writes_float_bits_ = false;
  std::vector<compiler::FlatPlane> used_planes_;
  bool varies_planes_ = false;
  std::vector<Forms> forms_;
  std::vector<std::shared_ptr<RaceGuard>> guards_;       ///< By task; null where there can be no race.
  size_t guarded_buffers_ = signature().buffers.size();  ///< Another form may add locals that they do not know.
  std::unique_ptr<HandReverse> hand_reverse_;
  /// What each runnable was before it was optimised, which leaves it without some of its derivatives.
  std::unordered_map<const Runnable*, std::pair<compiler::Task, FlatCode>> sources_;
  std::array<FlatCode, 2> flat_;
  std::shared_ptr<KernelCode> validating_;
  std::shared_ptr<KernelCode> tangent_;
  std::shared_ptr<KernelCode> clearing_;
  std::map<std::vector<int>, std::shared_ptr<KernelCode>> tracking_;
  std::map<std::vector<bool>, std::shared_ptr<KernelCode>> with_only_cuts_;
};

}  // namespace pullback::runtime
