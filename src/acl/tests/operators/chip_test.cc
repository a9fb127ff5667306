#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_mhc_post_backward.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_strided_slice_grad.h"

namespace pullback::acl::test {
namespace {

TEST(Chip, RefusesOnlyTheOperatorsThatItIsKnownToLack) {
  struct Case {
    const char* name;
    bool has_slice_gradient;
    bool has_mhc_gradient;
  };
  const Case cases[] = {{nullptr, true, true},        {"Ascend950PR_9599", true, true}, {"Ascend910_9391", false, true},
                        {"Ascend910B2", false, true}, {"Ascend310B1", false, false},    {"Ascend310P3", false, false},
                        {"Ascend910A", false, false}};
  for (const Case& it : cases) {
    const Variable chip("PULLBACK_SOC", it.name);
    uint64_t size = 0;
    aclOpExecutor* executor = nullptr;
    // An operator that exists goes on to look at its arguments.
    const auto expect = [](int status, bool exists) {
      EXPECT_REFUSED(status, exists ? 161001 : 161002,
                     exists ? "must not be null" : "lacks this operator; it runs on Ascend 950");
    };
    expect(aclnnStridedSliceGradGetWorkspaceSize({}, {}, {}, {}, {}, 0, 0, 0, 0, 0, {}, &size, &executor),
           it.has_slice_gradient);
    expect(aclnnMhcPostBackwardGetWorkspaceSize({}, {}, {}, {}, {}, {}, {}, {}, {}, &size, &executor),
           it.has_mhc_gradient);
    expect(aclnnModulateGetWorkspaceSize({}, {}, {}, {}, &size, &executor), true);
  }
}

}  // namespace
}  // namespace pullback::acl::test
