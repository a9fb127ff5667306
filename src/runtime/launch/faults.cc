#include "runtime/launch/faults.h"

#include <algorithm>
#include <iostream>

#include "core/fail.h"

namespace pullback::runtime {

std::string fill_message(const compiler::Signature& signature, int message, const Scalar* values) {
  const compiler::Message& form = signature.messages[message];
  std::string text = form.fill({values, form.types.size()});
  if (form.fatal) fail<FailedAssertion>("{}\n{}", text, signature.positions[form.position].to_string());
  return text;
}

void show_printed(const Options& options, const std::string& text) {
  if (options.print) return options.print(text);
  std::cout << text;
}

void report_out_of_range(const Options& options, Warnings& warnings, const compiler::AnalysedTask& task,
                         const compiler::Access& access, const compiler::Buffer& buffer,
                         const std::array<int32_t, compiler::kMaxAxes>& indices) {
  std::array<int64_t, compiler::kMaxAxes> wide{};
  std::ranges::copy(indices, wide.begin());
  const std::string fault = describe_bad_index(buffer, wide);
  const std::string where = task.signature.positions[access.instruction->position].to_string();
  if (options.checks_indices()) fail<OutOfRange>("in kernel {}, {}\n{}", task.signature.name, fault, where);
  warnings.add(where, fmt::format("in kernel {}, {}. Such a load gives zero and such a store is dropped; debug=True "
                                  "makes it an error.\n{}",
                                  task.signature.name, fault, where));
}

void warn_of_stray(Warnings& warnings, const compiler::AnalysedTask& task, const compiler::Access& access) {
  warnings.add(fmt::format(
      "in kernel {}, an index of {} leaves its axis and lands on an element that the same loop may use elsewhere, so "
      "the result cannot be trusted; debug=True shows the index.\n{}",
      task.signature.name, task.buffer_of(access).name,
      task.signature.positions[access.instruction->position].to_string()));
}

}  // namespace pullback::runtime
