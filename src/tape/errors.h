#pragma once

#include "pullback/error.h"

namespace pullback::tape {

/// An index outside its axis: always from the host, and from a kernel in debug mode.
class IndexError : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// The tape cannot give the true gradient.
class GradientError : public Error {
 public:
  using Error::Error;
};

}  // namespace pullback::tape
