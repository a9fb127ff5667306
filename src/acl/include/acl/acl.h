/* Pullback's AscendCL runtime: the one header that most programs include. */
#pragma once

#include "acl_mdl.h"
#include "acl_op.h"
#include "acl_rt.h"
