#pragma once

// Kernels, the tape and operators on fields, in namespace `pullback::kernels`. Link `Pullback::pullback_kernels`.

#include "pullback/error.h"
#include "pullback/kernels/array.h"
#include "pullback/kernels/control.h"
#include "pullback/kernels/derivatives.h"
#include "pullback/kernels/field.h"
#include "pullback/kernels/kernel.h"
#include "pullback/kernels/linear_algebra.h"
#include "pullback/kernels/math.h"
#include "pullback/kernels/operators.h"
#include "pullback/kernels/runtime.h"
#include "pullback/kernels/types.h"
#include "pullback/kernels/var.h"
