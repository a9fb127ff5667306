#pragma once

#include "core/operand.h"

namespace pullback {

/// The answers are exact, so interleaved views such as column slices of one matrix count as apart. The question is
/// NP-complete, though, and a search that runs too long on contrived strides ends in `Unknown`.
enum class Overlap { No, Yes, Unknown };

/// Whether two elements of a non-empty tensor share an address.
Overlap self_overlap(const Operand& operand);

/// Whether two non-empty tensors share a byte.
Overlap overlap(const Operand& first, const void* first_address, const Operand& second, const void* second_address);

}  // namespace pullback
