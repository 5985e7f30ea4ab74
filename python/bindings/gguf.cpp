// The metadata of a GGUF file, from which Python builds the tokenizer.

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>

#include "checkpoint/gguf_file.h"
#include "common.h"

namespace moiety {
namespace {

namespace nb = nanobind;

// A token need not be UTF-8, and its bytes must come back from the string.
nb::object LosslessText(std::string_view bytes) {
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "surrogateescape");
  if (text == nullptr) throw nb::python_error();
  return nb::steal(text);
}

nb::object ItemToPython(const GgufValue::Item& item) {
  return std::visit(
      [](auto held) {
        if constexpr (std::is_same_v<decltype(held), std::string_view>) {
          return LosslessText(held);
        } else {
          return nb::cast(held);
        }
      },
      item);
}

nb::dict ReadGgufMetadata(const std::filesystem::path& path) {
  const GgufFile file = [&] {
    const ReleasedGil released;
    return GgufFile::FirstPart(path);
  }();
  nb::dict metadata;
  for (const auto& [key, value] : file.metadata()) {
    nb::list items;
    value.ForEach([&](const GgufValue::Item& item) { items.append(ItemToPython(item)); });
    metadata[LosslessText(key)] = value.is_array() ? nb::object(items) : nb::object(items[0]);
  }
  return metadata;
}

}  // namespace

void BindGguf(nb::module_& module) {
  module.def("read_gguf_metadata", ReadGgufMetadata, nb::arg("path"),
             nb::sig("def read_gguf_metadata(path: str | os.PathLike[str]) -> dict[str, typing.Any]"),
             "Returns all keys of a GGUF file, or of the first part of a split one. Reads only the header.");
}

}  // namespace moiety
