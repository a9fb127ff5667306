#include "compiler/autodiff/validate.h"

#include <fmt/ranges.h>

#include "compiler/autodiff/activity.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

std::string escape_braces(const std::string& text) {
  std::string escaped;
  for (const char letter : text) escaped.append(letter == '{' || letter == '}' ? 2 : 1, letter);
  return escaped;
}

void report_write(Signature& signature, Emitter& emitter, const Instruction& write) {
  const Buffer& buffer = signature.buffers[write.place.buffer];
  Instruction report{.op = Op::Report, .immediate = signature.messages.size()};
  for (const Layout::Axis& axis : buffer.layout.axes()) {
    const Value index = write.operands[report.operands.size()];
    report.operands.push_back(emitter.apply(Op::Add, index, emitter.number(Type::I32, axis.first)));
  }
  const size_t rank = report.operands.size();
  const std::vector<std::string> fields(std::max<size_t>(rank, 1), rank == 0 ? "None" : "{}");
  signature.messages.push_back(
      {.format = fmt::format("kernel {} writes {}[{}] after this tape has read it. That breaks Taichi's global data "
                             "access rule, which validation=True checks; Pullback's own gradient does not need it.",
                             escape_braces(signature.name), escape_braces(buffer.name), fmt::join(fields, ", ")),
       .types = std::vector(rank, Type::I32),
       .fatal = true,
       .position = write.position});
  emitter.emit(std::move(report));
}

}  // namespace

void add_access_checks(Kernel& kernel) {
  Signature& signature = kernel.signature;
  for (Task& task : kernel.tasks) {
    rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& access) {
      if (is_access(access.op) && is_differentiable(signature, access) &&
          !signature.buffers[access.place.buffer].is_local) {
        const Type type = working_type(signature.buffers[access.place.buffer].type);
        const Place mark = access.place.on(Plane::Shadow);
        const Value one = emitter.number(type, 1);
        if (access.op == Op::Load) {
          emitter.store(mark, access.indices(), one);
        } else {
          emitter.when(emitter.apply(Op::Eq, emitter.load(type, mark, access.indices()), one),
                       [&] { report_write(signature, emitter, access); });
        }
      }
      emitter.append(std::move(access));
    });
    clean_up(signature, task);
  }
}

}  // namespace pullback::compiler
