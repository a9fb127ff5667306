#include "pullback/kernels/kernel.h"

#include "dsl/array_arguments.h"
#include "dsl/trace.h"

namespace pullback::kernels {
namespace detail {

/// Without arrays it is bound to its fields once and for all.
struct KernelState {
  std::shared_ptr<RuntimeState> owner;
  std::shared_ptr<runtime::Program> program;
  std::unique_ptr<ArrayKernel> with_arrays;
};

namespace {

std::vector<Scalar> numbers_of(std::span<const Argument> arguments) {
  std::vector<Scalar> numbers;
  for (const auto& [given, array] : arguments) {
    for (int i = 0; array == nullptr && i < given.kind.count; ++i)
      numbers.push_back(read_number(type_of(given.kind.dtype), given.numbers, i));
  }
  return numbers;
}

runtime::CallNumbers judge(RuntimeState& owner, const compiler::Signature& signature, std::span<const Scalar> numbers) {
  runtime::CallNumbers tracked;
  for (int i = 0; i < std::ssize(numbers); ++i) {
    if (auto cut = owner.stripping.judge(owner.runtime, signature.name, signature.parameters[i], numbers[i]))
      tracked.arguments.push_back({i, std::move(cut)});
  }
  return tracked;
}

void run(RuntimeState& owner, const std::shared_ptr<runtime::Program>& program, std::span<const Scalar> numbers,
         std::byte* result) {
  const compiler::Signature& signature = program->signature();
  runtime::CallNumbers tracked = judge(owner, signature, numbers);
  const std::vector<Scalar> results = owner.runtime.launch(program, numbers, &tracked);
  for (size_t i = 0; i < results.size(); ++i) {
    const Type type = signature.buffers[signature.results.front()].type;
    if (i < tracked.results.size() && tracked.results[i])
      owner.stripping.note(owner.runtime, signature.name, type, results[i]);
    results[i].write(type, result + i * size_of(type));
  }
}

}  // namespace

void launch(const KernelState& kernel, std::initializer_list<Argument> arguments, void* result) {
  const std::vector<Scalar> numbers = numbers_of(arguments);
  kernel.owner->on_host("a launch", [&](runtime::Session& session) {
    if (kernel.program) return run(*kernel.owner, kernel.program, numbers, static_cast<std::byte*>(result));
    const ArrayArguments arrays(kernel.owner, *kernel.with_arrays, arguments);
    const std::shared_ptr<runtime::Program> program = kernel.with_arrays->bind(session, arrays.fields());
    arrays.check_writes(*program);
    run(*kernel.owner, program, numbers, static_cast<std::byte*>(result));
    arrays.copy_back(*program);
  });
}

void launch_reverse(const KernelState& kernel, std::initializer_list<Argument> arguments) {
  kernel.owner->on_host("a kernel's grad()", [&](runtime::Session& session) {
    std::shared_ptr<runtime::Program> program = kernel.program;
    if (!program)
      program =
          kernel.with_arrays->bind(session, ArrayArguments(kernel.owner, *kernel.with_arrays, arguments).fields());
    const std::vector<Scalar> numbers = numbers_of(arguments);
    runtime::CallNumbers tracked = judge(*kernel.owner, program->signature(), numbers);
    session.launch_reverse(*program, numbers, &tracked);
  });
}

}  // namespace detail

std::shared_ptr<const detail::KernelState> Runtime::make_kernel(const std::string& name,
                                                                std::initializer_list<detail::Parameter> parameters,
                                                                const Build& build, detail::Where where) const {
  runtime::Session& session = state_->host("kernel()");
  detail::Trace trace(*state_, name, where);
  detail::naming_line(trace.position(), [&] {
    const std::optional<detail::Local> result = build(trace.add_parameters(parameters));
    compiler::Builder& builder = detail::Trace::at({}).builder();
    if (result) builder.set_results(trace.read(detail::operand(*result)));
  });
  detail::KernelState kernel{.owner = state_, .with_arrays = std::make_unique<detail::ArrayKernel>(trace.finish())};
  if (kernel.with_arrays->arrays().empty()) kernel.program = std::exchange(kernel.with_arrays, {})->bind(session, {});
  return std::make_shared<const detail::KernelState>(std::move(kernel));
}

}  // namespace pullback::kernels
