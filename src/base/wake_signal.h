#pragma once

#include <sys/eventfd.h>

#include <cerrno>

#include "base/error.h"
#include "base/file_descriptor.h"

namespace moiety {

// An eventfd with which one thread wakes another from poll. The descriptor is readable from Set until Clear.
class WakeSignal {
 public:
  WakeSignal() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!fd_.valid()) Fail("cannot create an eventfd: {}", SystemMessage(errno));
  }

  int fd() const { return fd_.get(); }
  void Set() { eventfd_write(fd(), 1); }
  void Clear() {
    eventfd_t ignored = 0;
    eventfd_read(fd(), &ignored);
  }

 private:
  FileDescriptor fd_;
};

}  // namespace moiety
