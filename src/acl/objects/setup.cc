// The aclnn layer keeps no state that needs setting up, so these only do the part of aclInit and aclFinalize that a
// program can observe.
#include "acl/runtime/setup.h"

#include "acl/runtime/status.h"
#include "acl/runtime/stream.h"
#include "aclnn/aclnn_base.h"

using namespace pullback::acl;

aclnnStatus aclnnInit(const char* configPath) {
  return aclnn_call(__func__, [&] { load_configuration(configPath); });
}

aclnnStatus aclnnFinalize() { return aclnn_call(__func__, wait_for_all_streams); }
