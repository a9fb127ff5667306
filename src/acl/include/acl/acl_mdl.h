/* Pullback runs no offline models, so it has no aclmdl calls. Programs may still include this header. */
#pragma once

#include "acl_rt.h"
