/* Pullback has the aclnn operators and not the older aclop calls. Programs may still include this header. */
#pragma once

#include "acl_rt.h"
