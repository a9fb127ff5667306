#include "compiler/autodiff/tangent.h"

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/atomics.h"
#include "compiler/autodiff/companions.h"
#include "compiler/autodiff/decompositions.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

class TangentWriter {
 public:
  TangentWriter(const Signature& signature, Task& task)
      : signature_(signature), task_(task), tangents_{.exists = find_varied(signature, task)} {}

  void extend(Block& block) {
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      if (!instruction.regions.empty()) {
        return carry_through(emitter, instruction, {&tangents_}, [&](Block& region) { extend(region); });
      }
      emitter.append(instruction);
      if (is_access(instruction.op)) {
        if (is_differentiable(signature_, instruction)) extend_access(emitter, instruction);
      } else if (instruction.op != Op::Report && tangents_.exists.at(instruction.result())) {
        add_tangent(emitter, instruction, tangents_, std::identity());
      }
    });
  }

 private:
  void extend_access(Emitter& emitter, const Instruction& access) {
    Instruction twin{.op = access.op,
                     .operands = access.operands,
                     .immediate = access.immediate,
                     .place = access.place.on(Plane::Dual)};
    if (access.op != Op::Load) twin.operands.back() = tangents_.of(emitter, access.operands.back());
    if (access.results.empty()) return emitter.emit(std::move(twin));
    tangents_.define(emitter, access.result(), emitter.emit(access.result().type, std::move(twin)));
  }

  const Signature& signature_;
  Task& task_;
  Companions tangents_;
};

}  // namespace

Task with_tangents(const Signature& signature, Task task) {
  expand_decompositions(signature, task);
  normalise_atomics(signature, task);
  TangentWriter(signature, task).extend(task.body);
  clean_up(signature, task);
  return task;
}

}  // namespace pullback::compiler
