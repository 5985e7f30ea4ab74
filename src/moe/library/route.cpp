// moe::Route: the router's choice alone.

#include "base/require.h"
#include "moe/library/arguments.h"
#include "ops/cpu/cpu_device.h"

namespace moiety::moe {

Routes Route(const Array& logits, const RouterOptions& options, std::span<const std::int32_t> token_ids) {
  const int tokens = CheckRows("logits", logits, {}, {});
  const RouterConfig config = ConfigOf(options, logits.shape[1]);
  const std::span table = options.hash_table;
  if (!table.empty()) CheckTokenIds(token_ids, tokens, Count(table) / config.top_k);
  for (int token = 0; token < tokens && !table.empty(); ++token) {
    for (const std::int32_t expert :
         table.subspan(std::int64_t{token_ids[token]} * config.top_k, config.top_k)) {
      RequireRange("a value of hash_table", expert, 0, config.experts - 1);
    }
  }

  // The CPU's device memory is the caller's.
  thread_local ThreadPool pool(1);
  thread_local cpu::CpuDevice device(pool, Precision::kFloat32, cpu::ChooseIsa());
  std::vector<float> wide(std::int64_t{tokens + 1} * config.experts);
  const Tensor rows(wide.data(), DType::kF32, tokens + 1, config.experts);
  const Tensor bias = rows.Rows(tokens, 1);
  device.Copy(ViewOf(logits, {0, tokens}), rows);
  if (config.has_bias) device.Copy(ViewOf(options.bias, {0, 1}), bias);

  const auto view = [](std::span<const std::int32_t> ints) {
    return DeviceInts(const_cast<std::int32_t*>(ints.data()), std::ssize(ints));
  };
  const std::int64_t slots = std::int64_t{tokens} * config.top_k;
  Routes routes{std::vector<float>(slots), std::vector<std::int32_t>(slots)};
  device.Route(rows.FirstRows(tokens), config, {bias, view(table), view(token_ids)},
               {view(routes.ids), Tensor(routes.weights.data(), DType::kF32, tokens, config.top_k)});
  return routes;
}

}  // namespace moiety::moe
