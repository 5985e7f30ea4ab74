// Releasing and taking the GIL, safely also in a daemon thread while Python exits.
//
// Before 3.14, Python ends a thread that asks for the GIL at that time, with pthread_exit. The unwinding
// would meet a destructor or a catch-all of nanobind's, and abort the process. So the thread is parked
// instead, as later versions do themselves.

#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace moiety {

template <class Call>
auto ParkIfPythonExits(const Call& call) {
  try {
    return call();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// A scope without the GIL.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    ParkIfPythonExits([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

using WithoutGil = nanobind::call_guard<ReleasedGil>;

// Returns call(), which runs with the GIL. Python code in it may give the GIL up and ask for it again.
template <class Call>
auto WithGil(const Call& call) {
  // Not nanobind's guard, whose constructor is noexcept.
  const struct Held {
    PyGILState_STATE state = ParkIfPythonExits(PyGILState_Ensure);
    ~Held() { PyGILState_Release(state); }
  } held;
  return ParkIfPythonExits(call);
}

// Runs Python's signal handlers, so that Ctrl-C can end a wait.
inline void CheckSignals() {
  WithGil([] {
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  });
}

}  // namespace moiety
