#pragma once

#include <stdexcept>

#include "pullback/export.h"

namespace pullback {

/// The base of everything that Pullback throws.
class PULLBACK_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's mistake. The message names the argument, what came and what was expected.
class PULLBACK_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// An index outside its axis: always from the host, and from a kernel in debug mode.
class PULLBACK_API OutOfRange : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// Two iterations of a parallel loop conflict over an element. Found in debug mode.
class PULLBACK_API DataRace : public Error {
 public:
  using Error::Error;
};

/// The true gradient cannot be given, or a check found a wrong or non-finite one.
class PULLBACK_API GradientError : public Error {
 public:
  using Error::Error;
};

/// A valid request that Pullback cannot serve.
class PULLBACK_API Unsupported : public Error {
 public:
  using Error::Error;
};

class PULLBACK_API OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A bug in Pullback.
class PULLBACK_API InternalError : public Error {
 public:
  using Error::Error;
};

}  // namespace pullback
