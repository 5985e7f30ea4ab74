#include "transport/transport.h"

#include <fmt/core.h>

namespace moiety {

std::string Status::Describe() const {
  if (ok()) return "ok";
  return fmt::format("rank {} {}", peer,
                     code == Code::kTimedOut ? "did not answer in time" : "sent a bad message");
}

}  // namespace moiety
