#include "runtime/launch/faults.h"

#include <algorithm>
#include <iostream>

#include "compiler/ir/faults.h"
#include "compiler/ir/refusal.h"
#include "core/fail.h"

namespace pullback::runtime {
namespace {

using compiler::IndexChecks;

void warn_of_stray(Warnings& warnings, const compiler::Signature& signature, int32_t position, std::string_view what) {
  if (signature.index_checks == IndexChecks::None) return;
  const std::string where = signature.positions[position].to_string();
  warnings.add(where, fmt::format("in kernel {}, {}. As in Taichi, that means another element of the field; "
                                  "check_out_of_bound=True makes it an error, and False allows it.\n{}",
                                  signature.name, what, where));
}

}  // namespace

std::string fill_message(const compiler::Signature& signature, int message, const Scalar* values) {
  const compiler::Message& form = signature.messages[message];
  std::string text = form.fill({values, form.types.size()});
  if (!form.fatal) return text;
  if (is_refusal(form))
    fail<GradientError>("in kernel {}, {}\n{}", signature.name, text, signature.positions[form.position].to_string());
  throw FailedAssertion(fmt::format("{}\n{}", text, signature.positions[form.position].to_string()), message,
                        {values, values + form.types.size()});
}

void show_printed(const Options& options, const std::string& text) {
  if (options.print) return options.print(text);
  std::cout << text;
}

void report_token(Warnings& warnings, Runnable& runnable, Scalar token, std::span<const Scalar> parameters) {
  const compiler::Signature& signature = runnable.analysed().signature;
  const compiler::Token fault{static_cast<int32_t>(token.bits)};
  if (fault.is_fatal()) raise_fault(signature, fault, parameters);
  if (!runnable.used_strays.insert(fault.site()).second) return;
  const compiler::FaultSite& site = signature.fault_sites[fault.site()];
  const std::string what = describe_fault(signature, fault, parameters);
  if (site.kind != compiler::FaultSite::Kind::Overflow) return warn_of_stray(warnings, signature, site.position, what);
  const std::string where = signature.positions[site.position].to_string();
  warnings.add(
      where, fmt::format("in kernel {}, {}; use a wider type unless that is meant.\n{}", signature.name, what, where));
}

void report_bad_index(Warnings& warnings, const compiler::AnalysedTask& task, const compiler::Access& access,
                      const compiler::Buffer& buffer, const std::array<int32_t, compiler::kMaxAxes>& indices) {
  const IndexChecks checks = task.signature.index_checks;
  if (checks == IndexChecks::None || !answers_for_indices(task.task, *access.instruction)) return;
  std::array<int64_t, compiler::kMaxAxes> wide{};
  std::ranges::copy(indices, wide.begin());
  const std::string what = describe_bad_index(buffer, wide);
  const int32_t position = access.instruction->position;
  if (checks == IndexChecks::Axes || !buffer.layout.cell(indices)) refuse_index(task.signature, position, what);
  if (!task.task.is_reverse) warn_of_stray(warnings, task.signature, position, what);
}

void require_harmless(Runnable& runnable, const Stray& stray, const compiler::Buffer& buffer,
                      std::span<const Scalar> parameters, const Range& range) {
  const compiler::Signature& signature = runnable.analysed().signature;
  // Some of Taichi's own examples race like this.
  if (signature.index_checks == IndexChecks::None) return;
  const compiler::Access* other = runnable.find_stray_conflict(*stray.access, Box::of_cell(buffer.layout, stray.cell),
                                                               parameters, range, /*on_tape=*/false);
  if (other == nullptr) return;
  fail<DataRace>(
      "in kernel {}, an index of {} leaves its axis and lands on an element that the same loop {} elsewhere. Keep it "
      "on its axis; check_out_of_bound=True shows the index.\n{}",
      signature.name, buffer.name, other->writes() ? "writes" : "reads",
      signature.positions[stray.access->instruction->position].to_string());
}

}  // namespace pullback::runtime
