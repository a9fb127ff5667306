#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "compiler/probe.h"
#include "runtime/launch/device.h"
#include "runtime/launch/races/verdicts.h"

namespace pullback::runtime {

/// Two iterations that meet.
struct Race {
  struct Touch {
    int64_t iteration;  ///< Counted in the order of the loop.
    int access;
  };
  Touch earlier;
  Touch later;
  std::array<int32_t, compiler::kMaxAxes> element;
};

/// Runs a probe on a device, ahead of a launch of its task. It leaves that launch's memory as it was.
class Prober : public std::enable_shared_from_this<Prober> {
 public:
  Prober(std::shared_ptr<compiler::Backend> backend, compiler::Probe probe);

  /// Whether what it finds depends on memory.
  bool reads_data() const { return !inputs_.empty(); }
  /// What it found for a launch like this one. `trusts_version` has a flag for each buffer, or is empty to trust none.
  std::optional<bool> recall(Device& device, const Launch& launch, std::span<const uint8_t> trusts_version);
  /// What decides the answer for that launch, besides memory.
  const Verdicts::Key& key() const { return key_; }
  /// Looks for a race in the launch that `recall` was last given, and remembers the answer.
  bool decide(Device& device, const Launch& launch);
  /// For a probe that was made to name a race.
  std::optional<Race> name(Device& device, const Launch& launch);

 private:
  using Header = std::array<int64_t, compiler::Probe::kHeaderCells>;

  void bind(const Launch& launch);
  void find_regions(Device& device, const Launch& launch);
  void make_room(Device& device);
  Header run(Device& device, const Launch& launch);

  std::shared_ptr<compiler::Backend> backend_;
  compiler::Probe probe_;
  Runnable runnable_;
  std::vector<int> deciding_parameters_;
  std::vector<size_t> inputs_;  ///< Its footprints, but for those on the marks.
  Verdicts verdicts_;
  std::unique_ptr<Field> marks_;
  int64_t base_ = 1;
  bool has_run_ = false;

  // Of the present launch.
  std::vector<Scalar> parameters_;
  Verdicts::Key key_;
  std::vector<uint64_t> versions_;  ///< By input, as in `Verdicts::Input`.
  std::vector<Verdicts::Input> regions_;
  std::optional<bool> answer_;
};

}  // namespace pullback::runtime
