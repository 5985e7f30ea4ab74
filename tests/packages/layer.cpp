#include <moiety/moe.h>

#include <algorithm>

int main(int, char** argv) {
  const auto layer = moiety::moe::Layer::FromCheckpoint(moiety::moe::MakeRuntime(), argv[1], 0);
  const std::vector<float> hidden(layer.hidden_size(), 1);
  std::vector<float> out(hidden.size());
  layer.Forward({.hidden = {hidden.data(), moiety::moe::Type::kF32, {1, layer.hidden_size()}}}, out.data());
  return std::ranges::any_of(out, [](float value) { return value > 0; }) ? 0 : 1;
}
