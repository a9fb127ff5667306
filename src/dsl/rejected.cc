// Mistakes that must not compile, each with a message that says what to do. A test compiles one at a time.
#include "pullback/kernels.h"

using namespace pullback::kernels;

void mistake([[maybe_unused]] const Field<float>& x) {
#if defined(VALUE_AS_BOOL)
  if (x(0) > 0) x(0) = 0;
#elif defined(NAMED_ELEMENT)
  auto copy = x(0);
  copy = x(1);
#elif defined(RETURN_FROM_BRANCH)
  if_(x(0) > 0, [&] { return x(0); });
#endif
}
