#include "transport/ucx_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <utility>

#include "base/error.h"

namespace moiety {
namespace {

// Sets the options that UCX reads only from the environment. A value that the user has set stays.
void SetDefaults() {
  for (const auto& [name, value] : {
           // No signal handlers, and no patching of libc's mmap.
           std::pair{"UCX_ERROR_SIGNALS", ""},
           {"UCX_DEBUG_SIGNO", "0"},
           {"UCX_MEM_EVENTS", "n"},
           // With the default of 8 KiB, TCP reaches less than half of its speed.
           {"UCX_TCP_TX_SEG_SIZE", "256K"},
           {"UCX_TCP_RX_SEG_SIZE", "256K"},
       }) {
    setenv(name, value, /*replace=*/0);
  }
}

template <class Function>
void Find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) Fail("the installed UCX lacks {}; moiety needs version 1.13 or later", name);
}

UcxLibrary Load() {
  SetDefaults();
  void* library = dlopen("libucp.so.0", RTLD_NOW);
  if (library == nullptr)
    Fail("UCX is needed, and cannot be loaded (on Debian, install libucx0): {}", dlerror());
  UcxLibrary ucx{};
#define MOIETY_FIND(name) Find(library, "ucp_" #name, ucx.name)
  MOIETY_FIND(config_read);
  MOIETY_FIND(config_modify);
  MOIETY_FIND(config_release);
  MOIETY_FIND(init_version);
  MOIETY_FIND(cleanup);
  MOIETY_FIND(worker_create);
  MOIETY_FIND(worker_destroy);
  MOIETY_FIND(worker_get_address);
  MOIETY_FIND(worker_release_address);
  MOIETY_FIND(worker_set_am_recv_handler);
  MOIETY_FIND(worker_get_efd);
  MOIETY_FIND(worker_progress);
  MOIETY_FIND(worker_arm);
  MOIETY_FIND(ep_create);
  MOIETY_FIND(ep_close_nbx);
  MOIETY_FIND(am_send_nbx);
  MOIETY_FIND(request_check_status);
  MOIETY_FIND(request_free);
#undef MOIETY_FIND
  Find(library, "ucs_status_string", ucx.status_string);
  return ucx;
}

}  // namespace

const UcxLibrary& UcxLibrary::Get() {
  static const UcxLibrary ucx = Load();
  return ucx;
}

}  // namespace moiety
