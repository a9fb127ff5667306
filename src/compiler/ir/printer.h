#pragma once

#include <string>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Program-like text. Values are numbered in order of appearance, so equal programs print alike.
std::string print(const Signature& signature, const Task& task);
std::string print(const Kernel& kernel);

}  // namespace pullback::compiler
