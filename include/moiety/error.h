#pragma once

#include <stdexcept>

/// The exceptions that moiety throws.

namespace moiety {

/// The base of every exception that moiety throws. `what()` names the cause and is fit to show a user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An option or a request that cannot work. The object that refused it stays usable.
class InvalidArgumentError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint that is incomplete, damaged or of an unsupported kind.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// The model or its cache does not fit in memory.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

/// A failure of ranks: they did not join, failed while the engine started, or were lost and not replaced.
class RankError : public Error {
 public:
  using Error::Error;
};

}  // namespace moiety
