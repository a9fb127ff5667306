#pragma once

// Every operator, and what is needed to call one.

#include "pullback/dtype.h"
#include "pullback/error.h"
#include "pullback/mhc.h"
#include "pullback/modulate.h"
#include "pullback/pad.h"
#include "pullback/plan.h"
#include "pullback/slice.h"
#include "pullback/tensor.h"
#include "pullback/threads.h"
