#include "pullback/plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/common/target.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

namespace pullback::HWY_NAMESPACE {
int64_t this_target() { return HWY_TARGET; }
}  // namespace pullback::HWY_NAMESPACE

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(this_target);

std::string_view vector_target() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(this_target)()); }

}  // namespace pullback
#endif
