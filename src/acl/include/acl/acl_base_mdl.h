/* Pullback runs no offline models, so it has none of their types. Programs may still include this header. */
#pragma once

#include "acl_base_rt.h"
