#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <span>

namespace moiety {

namespace ep {
void Bind(nanobind::module_& module);
}
namespace moe {
void Bind(nanobind::module_& module);
}

using AnyInput = nanobind::ndarray<nanobind::ro, nanobind::c_contig, nanobind::device::cpu>;
using AnyOutput = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
template <class T>
using ArrayOf = nanobind::ndarray<T, nanobind::c_contig, nanobind::device::cpu>;

template <class T>
std::span<T> Items(const ArrayOf<T>& array) {
  return {array.data(), array.is_valid() ? array.size() : 0};
}

template <class T>
auto Copied(std::span<const T> items) {
  return nanobind::ndarray<nanobind::numpy, const T>(items.data(), {items.size()})
      .cast(nanobind::rv_policy::copy);
}

// Lets Ctrl-C end a wait.
inline void CheckSignals() {
  const nanobind::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

}  // namespace moiety
