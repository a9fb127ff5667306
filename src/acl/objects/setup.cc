#include "acl/runtime/setup.h"

#include "acl/runtime/status.h"
#include "aclnn/aclnn_base.h"

using namespace pullback::acl;

aclnnStatus aclnnInit(const char* configPath) {
  return aclnn_call(__func__, [&] { start_aclnn(configPath); });
}

aclnnStatus aclnnFinalize() { return aclnn_call(__func__, finish_aclnn); }
