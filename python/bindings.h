#pragma once

#include <nanobind/nanobind.h>

namespace moiety::ep {

void Bind(nanobind::module_& module);

}  // namespace moiety::ep
