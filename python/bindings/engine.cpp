// Bindings of moiety/engine.h: the engine, its options, its requests and its reports.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common.h"
#include "moiety/engine.h"

namespace moiety {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// Binds a struct from the list of its fields. The structured binding does not compile if the list lacks one.
#define MOIETY_FIELD_NAME(field) field
#define MOIETY_BIND_FIELD(field) bound.def_rw(#field, &Struct::field)
#define MOIETY_BIND_FIELDS(module, Type, FIELDS)                         \
  [&] {                                                                  \
    using Struct = Type;                                                 \
    [[maybe_unused]] const auto& [FIELDS(MOIETY_FIELD_NAME)] = Struct{}; \
    auto bound = nb::class_<Struct>(module, #Type).def(nb::init());      \
    FIELDS(MOIETY_BIND_FIELD);                                           \
  }()

TokenMask MaskOf(const nb::bytes& bits) { return {bits.c_str(), bits.c_str() + bits.size()}; }

void BindRequests(nb::module_& module) {
  MOIETY_BIND_FIELDS(module, SamplingParams, MOIETY_SAMPLING_PARAMS);

  nb::class_<Request>(module, "Request")
      .def(nb::init<std::vector<TokenId>, SamplingParams>(), "prompt"_a, "params"_a)
      .def_static(
          "of_embeddings",
          [](const ArrayOf<const float>& rows, const SamplingParams& params) {
            return Request{{}, params, {rows.data(), rows.data() + rows.size()}};
          },
          "rows"_a, "params"_a)
      .def(
          "allow", [](Request& request, const nb::bytes& allowed) { request.allowed = MaskOf(allowed); },
          "allowed"_a)
      .def_rw("draft_logits", &Request::draft_logits)
      .def_rw("prompt_len", &Request::prompt_len)
      .def_rw("cache_salt", &Request::cache_salt);

  nb::class_<Logprob>(module, "Logprob")
      .def_ro("token", &Logprob::token)
      .def_ro("logprob", &Logprob::logprob)
      .def_ro("rank", &Logprob::rank);

  nb::class_<PromptReport>(module, "PromptReport")
      .def_ro("cached_tokens", &PromptReport::cached_tokens)
      .def_ro("queue_seconds", &PromptReport::queue_seconds)
      .def_ro("logprobs", &PromptReport::logprobs);

  nb::class_<Output>(module, "Output")
      .def_ro("prompt", &Output::prompt)
      .def_ro("id", &Output::id)
      .def_ro("token_ids", &Output::token_ids)
      .def_ro("logprobs", &Output::logprobs)
      .def_ro("draft", &Output::draft)
      .def_prop_ro("error", [](const Output& output) { return TextOf(output.error); })
      .def_prop_ro("logits",
                   [](Output& output) {
                     return nb::ndarray<nb::numpy, float>(output.logits.data(), {output.logits.size()});
                   })
      .def_prop_ro(
          "finish_reason",
          [](const Output& output) -> std::optional<std::string> {
            if (!output.finished()) return std::nullopt;
            if (output.finish_reason == FinishReason::kError) return "error";
            if (output.finish_reason == FinishReason::kUnavailable) return "unavailable";
            return output.finish_reason == FinishReason::kStop ? "stop" : "length";
          },
          nb::sig(
              "def finish_reason(self) -> typing.Literal['stop', 'length', 'error', 'unavailable'] | None"));
}

void BindSettings(nb::module_& module) {
  module.attr("VERSION") = MOIETY_VERSION;
  module.attr("DEFAULT_MASTER_PORT") = kDefaultMasterPort;
  module.attr("DEFAULT_JOIN_TIMEOUT") = kDefaultJoinTimeout;
  module.attr("DEFAULT_PREFILL_STEP_SECONDS") = kDefaultPrefillStepSeconds;
  nb::class_<SpeculativeConfig>(module, "SpeculativeConfig")
      .def(nb::init())
      .def_rw("method", &SpeculativeConfig::method)
      .def_rw("num_speculative_tokens", &SpeculativeConfig::num_speculative_tokens)
      .def_rw("adaptive", &SpeculativeConfig::adaptive);
  MOIETY_BIND_FIELDS(module, EngineOptions, MOIETY_ENGINE_OPTIONS);
}

void BindReports(nb::module_& module) {
  nb::class_<RankRole>(module, "RankRole")
      .def_ro("stage", &RankRole::stage)
      .def_ro("replica", &RankRole::replica)
      .def_ro("slice", &RankRole::slice);

  const auto state_name = [](const RankInfo& info) {
    return info.state == RankState::kUp ? "up" : info.state == RankState::kDown ? "down" : "loading";
  };
  nb::class_<RankInfo>(module, "RankInfo")
      .def_ro("rank", &RankInfo::rank)
      .def_ro("role", &RankInfo::role)
      .def_prop_ro("host", [](const RankInfo& info) { return TextOf(info.host); })
      .def_ro("pid", &RankInfo::pid)
      .def_prop_ro("state", state_name, nb::sig("def state(self) -> typing.Literal['loading', 'up', 'down']"))
      .def_ro("threads", &RankInfo::threads)
      .def_ro("kernels", &RankInfo::kernels)
      .def_ro("speed", &RankInfo::speed)
      .def_ro("expert_rows", &RankInfo::expert_rows)
      .def_ro("weight_bytes", &RankInfo::weight_bytes)
      .def_ro("kv_cache_bytes", &RankInfo::kv_cache_bytes)
      .def("__repr__", [=](const RankInfo& info) {
        return nb::str("RankInfo(rank={}, host={!r}, pid={}, state={!r})")
            .format(info.rank, info.host, info.pid, state_name(info));
      });

  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("steps", &EngineStats::steps)
      .def_ro("computed_tokens", &EngineStats::computed_tokens)
      .def_ro("generated_tokens", &EngineStats::generated_tokens)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("experts_touched", &EngineStats::experts_touched)
      .def_ro("overlapped_steps", &EngineStats::overlapped_steps)
      .def_ro("failovers", &EngineStats::failovers)
      .def_ro("replayed_requests", &EngineStats::replayed_requests)
      .def_ro("checksum_errors", &EngineStats::checksum_errors)
      .def_ro("drafts", &EngineStats::drafts)
      .def_ro("draft_tokens", &EngineStats::draft_tokens)
      .def_ro("accepted_tokens", &EngineStats::accepted_tokens)
      .def_ro("accepted_tokens_per_position", &EngineStats::accepted_tokens_per_position)
      .def_ro("prompt_tokens", &EngineStats::prompt_tokens)
      .def_ro("cached_tokens", &EngineStats::cached_tokens)
      .def_ro("expert_hits", &EngineStats::expert_hits)
      .def_ro("expert_misses", &EngineStats::expert_misses)
      .def_ro("expert_bytes_read", &EngineStats::expert_bytes_read)
      .def_ro("weight_cache_hits", &EngineStats::weight_cache_hits)
      .def_ro("weight_cache_misses", &EngineStats::weight_cache_misses)
      .def_ro("weight_cache_bytes_read", &EngineStats::weight_cache_bytes_read)
      .def_ro("restored_tokens", &EngineStats::restored_tokens)
      .def_ro("kv_bytes_read", &EngineStats::kv_bytes_read)
      .def_ro("kv_bytes_written", &EngineStats::kv_bytes_written)
      .def_ro("kv_bytes_on_disk", &EngineStats::kv_bytes_on_disk)
      .def_ro("running_requests", &EngineStats::running_requests)
      .def_ro("waiting_requests", &EngineStats::waiting_requests)
      .def_ro("kv_cache_usage", &EngineStats::kv_cache_usage);

  nb::class_<RankFailure>(module, "RankFailure")
      .def_prop_ro("time",
                   [](const RankFailure& failure) {
                     return std::chrono::duration<double>(failure.time.time_since_epoch()).count();
                   })
      .def_ro("rank", &RankFailure::rank)
      .def_prop_ro("reason", [](const RankFailure& failure) { return TextOf(failure.reason); });

  nb::class_<EngineHealth>(module, "EngineHealth")
      .def_ro("serving", &EngineHealth::serving)
      .def_ro("uncovered_experts", &EngineHealth::uncovered_experts)
      .def_ro("failures", &EngineHealth::failures);
}

void BindPlans(nb::module_& module) {
  nb::class_<RankPlan>(module, "RankPlan")
      .def_ro("rank", &RankPlan::rank)
      .def_ro("host", &RankPlan::host)
      .def_ro("role", &RankPlan::role)
      .def_ro("first_layer", &RankPlan::first_layer)
      .def_ro("last_layer", &RankPlan::last_layer)
      .def_ro("expert_slices", &RankPlan::expert_slices)
      .def_ro("weight_bytes", &RankPlan::weight_bytes)
      .def_ro("kv_cache_bytes", &RankPlan::kv_cache_bytes)
      .def_ro("working_bytes", &RankPlan::working_bytes)
      .def_ro("loss_is_survivable", &RankPlan::loss_is_survivable);

  nb::class_<WireBytes>(module, "WireBytes")
      .def_ro("dispatch", &WireBytes::dispatch)
      .def_ro("combine", &WireBytes::combine)
      .def_ro("all_reduce", &WireBytes::all_reduce)
      .def_ro("pipeline", &WireBytes::pipeline);

  nb::class_<ModelPlan>(module, "ModelPlan")
      .def_ro("parameters", &ModelPlan::parameters)
      .def_ro("active_parameters", &ModelPlan::active_parameters)
      .def_ro("expert_slices", &ModelPlan::expert_slices)
      .def_ro("mapped_parameters", &ModelPlan::mapped_parameters)
      .def_ro("kv_cache_tokens", &ModelPlan::kv_cache_tokens)
      .def_ro("wire_bytes_per_token", &ModelPlan::wire_bytes_per_token)
      .def_ro("expert_bytes", &ModelPlan::expert_bytes)
      .def_ro("expert_hit_rate", &ModelPlan::expert_hit_rate)
      .def_ro("disk_bytes_per_token", &ModelPlan::disk_bytes_per_token)
      .def_ro("kv_cache_dir_tokens", &ModelPlan::kv_cache_dir_tokens)
      .def_ro("sequences", &ModelPlan::sequences)
      .def_ro("context", &ModelPlan::context)
      .def_prop_ro("shortfall", [](const ModelPlan& plan) { return TextOf(plan.shortfall); })
      .def_ro("advised_expert_memory_bytes", &ModelPlan::advised_expert_memory_bytes)
      .def_ro("decode_bytes_per_token", &ModelPlan::decode_bytes_per_token)
      .def_ro("ranks", &ModelPlan::ranks)
      .def_ro("survives_loss_of_host", &ModelPlan::survives_loss_of_host);
}

void BindEngineClass(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def(
          "__init__",
          [](Engine* self, const EngineOptions& options, const nb::callable& on_progress) {
            const ReleasedGil released;
            // The callback runs Python code, which also lets a Ctrl-C raise.
            new (self) Engine(options, [&](std::int64_t loaded, std::int64_t total) {
              WithGil([&] { on_progress(loaded, total); });
            });
          },
          "options"_a, "on_progress"_a,
          nb::sig("def __init__(self, options: EngineOptions, "
                  "on_progress: collections.abc.Callable[[int, int], None]) -> None"))
      .def_static("check_config", &Engine::CheckConfig, "options"_a, WithoutGil())
      .def_static("plan", &Engine::Plan, "options"_a, "hosts"_a, "host_memory"_a = nb::none(), WithoutGil())
      .def_static("host_memory", &Engine::HostMemory)
      .def_static("measure_bandwidth", &Engine::MeasureBandwidth, "threads"_a = nb::none(), WithoutGil())
      .def("check_params", &Engine::CheckParams, "params"_a)
      .def("submit", &Engine::Submit, "requests"_a)
      .def("submit_logits", &Engine::SubmitLogits, "tokens"_a, "prompt_len"_a)
      .def(
          "poll",
          [](Engine& engine, const std::vector<RequestId>& ids, int timeout_ms) {
            return engine.Poll(ids, std::chrono::milliseconds(timeout_ms));
          },
          "ids"_a, "timeout_ms"_a, WithoutGil())
      .def(
          "poll_all",
          [](Engine& engine, int timeout_ms) {
            return engine.PollAll(std::chrono::milliseconds(timeout_ms));
          },
          "timeout_ms"_a, WithoutGil())
      .def(
          "allow",
          [](Engine& engine, RequestId id, const nb::bytes& allowed, std::vector<TokenId> draft,
             const std::vector<nb::bytes>& later_masks) {
            std::vector<TokenMask> masks = {MaskOf(allowed)};
            for (const nb::bytes& bits : later_masks) masks.push_back(MaskOf(bits));
            engine.AllowDraft(id, std::move(masks), std::move(draft));
          },
          "id"_a, "allowed"_a, "draft"_a = nb::tuple(), "masks"_a = nb::tuple())
      .def("reset_prefix_cache", &Engine::ResetPrefixCache)
      .def("cancel", &Engine::Cancel, "id"_a)
      .def(
          "resize",
          [](Engine& engine, int replicas, const nb::callable& on_wait) {
            const ReleasedGil released;
            engine.Resize(replicas, [&] { WithGil([&] { on_wait(); }); });
          },
          "data_parallel_size"_a, "on_wait"_a,
          nb::sig("def resize(self, data_parallel_size: int, on_wait: collections.abc.Callable[[], None]) -> "
                  "None"))
      .def_prop_ro("vocab_size", &Engine::vocab_size)
      .def_prop_ro("hidden_size", &Engine::hidden_size)
      .def_prop_ro("max_model_len", &Engine::max_model_len)
      .def_prop_ro("max_draft_tokens", &Engine::max_draft_tokens)
      .def_prop_ro("model_type", &Engine::model_type)
      .def_prop_ro("end_tokens", &Engine::end_tokens)
      .def("health", &Engine::health)
      .def("expert_load", &Engine::expert_load)
      .def("ranks", &Engine::ranks)
      .def("stats", &Engine::stats)
      .def("close", &Engine::Close, WithoutGil());
}

}  // namespace

void BindEngine(nb::module_& module) {
  BindRequests(module);
  BindSettings(module);
  BindReports(module);
  BindPlans(module);
  BindEngineClass(module);
}

}  // namespace moiety
