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
  FailedAssertion(const std::string& text, int number, std::vector<Scalar> shown)
      : Error(text), message(number), values(std::move(shown)) {}

  int message;  ///< In the kernel's signature.
  std::vector<Scalar> values;
};

/// Gives what a `print` says, or throws for an `assert`.
std::string fill_message(const compiler::Signature& signature, int message, const Scalar* values);
void show_printed(const Options& options, const std::string& text);

/// Throws for one that is fatal. Otherwise a value that strayed has been used.
void report_token(Warnings& warnings, Runnable& runnable, Scalar token, std::span<const Scalar> parameters);

/// For an index outside its axis: throws `OutOfRange`, warns or does nothing, as the kernel's `IndexChecks` say.
/// `buffer` is that of the field itself.
void report_bad_index(Warnings& warnings, const compiler::AnalysedTask& task, const compiler::Access& access,
                      const compiler::Buffer& buffer, const std::array<int32_t, compiler::kMaxAxes>& indices);

/// Throws `DataRace` if it lands on an element that the loop may use elsewhere. A tape judges that for itself.
void require_harmless(Runnable& runnable, const Stray& stray, const compiler::Buffer& buffer,
                      std::span<const Scalar> parameters, const Range& range);

}  // namespace pullback::runtime
