// moe::Route and RouteOnGpu: top-k routing from logits, without a layer.

#include <map>

#include "base/require.h"
#include "moe/library/arguments.h"
#include "ops/cpu/cpu_device.h"
#include "ops/gpus.h"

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

  // A CPU device works on host memory, so it can read the caller's arrays in place.
  thread_local ThreadPool pool(1);
  thread_local cpu::CpuDevice device(pool, Precision::kFloat32, cpu::ChooseIsa());
  std::vector<float> wide(std::int64_t{tokens + 1} * config.experts);
  const Tensor rows(wide.data(), DType::kF32, tokens + 1, config.experts);
  const Tensor bias = rows.Rows(tokens, 1);
  device.Copy(ViewOf(logits, {0, tokens}), rows);
  if (config.has_bias) device.Copy(ViewOf(options.bias, {0, 1}), bias);

  const std::int64_t slots = std::int64_t{tokens} * config.top_k;
  Routes routes{std::vector<float>(slots), std::vector<std::int32_t>(slots)};
  device.Route(rows.FirstRows(tokens), config, {bias, ViewOf(table), ViewOf(token_ids)},
               {ViewOf(routes.ids), Tensor(routes.weights.data(), DType::kF32, tokens, config.top_k)});
  return routes;
}

void RouteOnGpu(int gpu, void* stream, const Array& logits, const RouterOptions& options,
                std::span<const std::int32_t> token_ids, float* weights, std::int32_t* ids) {
  const int tokens = CheckRows("logits", logits, {}, {});
  const RouterConfig config = ConfigOf(options, logits.shape[1]);
  Require(logits.type == Type::kF32 && options.bias.type == Type::kF32, "the type of the logits or the bias",
          "narrower", "F32");
  if (!options.hash_table.empty()) CheckTokenIds(token_ids, tokens, std::nullopt);
  thread_local std::map<int, std::unique_ptr<Accelerator>> devices;
  std::unique_ptr<Accelerator>& device = devices[gpu];
  if (!device) device = OpenGpu(gpu, Precision::kFloat32);
  const auto following = device->Follow(stream);
  device->Route(
      ViewOf(logits, {0, tokens}), config,
      {config.has_bias ? ViewOf(options.bias, {0, 1}) : Tensor(), ViewOf(options.hash_table),
       ViewOf(token_ids)},
      {{ids, std::int64_t{tokens} * config.top_k}, Tensor(weights, DType::kF32, tokens, config.top_k)});
}

}  // namespace moiety::moe
