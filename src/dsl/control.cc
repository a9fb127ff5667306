#include "pullback/kernels/control.h"

#include "core/fail.h"
#include "dsl/trace.h"

namespace pullback::kernels {
namespace detail {

void branch(Operand condition, const Body& then, const Body& otherwise, Where where) {
  Trace& trace = Trace::at(where);
  const compiler::Value chosen = trace.read(condition).front();
  trace.construct([&] {
    trace.builder().begin_if(chosen);
    trace.region(then);
    if (otherwise) {
      trace.builder().begin_else();
      trace.region(otherwise);
    }
    Trace::at(where).builder().end_if();
  });
}

void for_loop(std::span<const Bounds> axes, bool serial, size_t arity,
              const std::function<void(std::span<const Local>)>& body, Where where) {
  Trace& trace = Trace::at(where);
  if (axes.size() != arity) {
    fail("a loop has {} axes but its body takes {} indices; {{a, b}} is two axes and Range(a, b) is one", axes.size(),
         arity);
  }
  std::vector<compiler::Builder::Range> ranges;
  for (const auto& [begin, end] : axes) {
    ranges.emplace_back(trace.read(operand(begin)).front(), trace.read(operand(end)).front());
  }
  trace.construct([&] {
    const Values counters = trace.builder().begin_for(ranges, serial);
    trace.region([&] {
      std::vector<Local> indices;
      for (const compiler::Value counter : counters) indices.push_back(trace.hold(DType::Int32, {counter}));
      body(indices);
    });
    Trace::at(where).builder().end_loop();
  });
}

void while_loop(const std::function<Local()>& condition, const Body& body, Where where) {
  Trace& trace = Trace::at(where);
  trace.construct([&] {
    trace.builder().begin_while();
    trace.region([&] {
      branch(operand(condition()), [] {}, [&] { break_(where); }, where);
      body();
    });
    Trace::at(where).builder().end_loop();
  });
}

void function(const std::function<void(Exit)>& body, Where where) {
  Trace& trace = Trace::at(where);
  trace.construct([&] {
    const compiler::Builder::Scope scope = trace.builder().begin_scope();
    trace.region([&] { body({trace.innermost_region(), scope.frame}); });
    Trace::at(where).builder().end_scope();
  });
}

void leave(Exit exit, Where where) {
  Trace& trace = Trace::at(where);
  if (!trace.is_open(exit.region)) fail("a Return is called after the end of the function that it came from");
  trace.builder().leave({exit.scope});
}

}  // namespace detail

void break_(detail::Where where) { detail::Trace::at(where).builder().break_loop(); }

void continue_(detail::Where where) { detail::Trace::at(where).builder().continue_loop(); }

}  // namespace pullback::kernels
