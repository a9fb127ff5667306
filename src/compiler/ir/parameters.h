// The launch parameters that no caller passes: lengths of buffers, and values that follow from other parameters.
#pragma once

#include <span>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Lets `axes` of a buffer have other lengths at each launch. `nesting` is the one that its layout was made with.
void open_axes(Signature& signature, int buffer, std::span<const int> axes, std::span<const int> nesting);

/// Whether code for `buffer` can run on memory with this layout.
bool accepts(const Buffer& buffer, const Layout& layout);

/// Sets the parameters that hold the lengths of `buffer`, from a layout that it accepts.
void set_lengths(const Buffer& buffer, const Layout& layout, std::span<Scalar> parameters);

/// The layout that `buffer` has in a launch.
Layout layout_in(const Buffer& buffer, std::span<const Scalar> parameters);

/// Sets the parameters in `Signature::derived`, once all the others are set.
void derive_parameters(const Signature& signature, std::span<Scalar> parameters);

}  // namespace pullback::compiler
