// What every device says about the things that go wrong in a kernel.
#pragma once

#include "pullback/error.h"
#include "runtime/launch/launch.h"
#include "runtime/launch/options.h"
#include "runtime/launch/warnings.h"

namespace pullback::runtime {

/// An `assert` in a kernel.
class FailedAssertion : public Error {
 public:
  using Error::Error;
};

/// Gives what a `print` says, or throws for an `assert`.
std::string fill_message(const compiler::Signature& signature, int message, const Scalar* values);
void show_printed(const Options& options, const std::string& text);

/// Throws `OutOfRange` if indices are checked, and otherwise warns. `buffer` is that of the field itself.
void report_out_of_range(const Options& options, Warnings& warnings, const compiler::AnalysedTask& task,
                         const compiler::Access& access, const compiler::Buffer& buffer,
                         const std::array<int32_t, compiler::kMaxAxes>& indices);

/// For a stray on an element that another access of the loop may use. A tape makes an error of that instead.
void warn_of_stray(Warnings& warnings, const compiler::AnalysedTask& task, const compiler::Access& access);

}  // namespace pullback::runtime
