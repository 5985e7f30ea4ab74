// The msgpack encoding of the control messages.

#include "engine/messages.h"

#include <cstring>
#include <msgpack.hpp>
#include <new>
#include <tuple>

#include "base/error.h"

namespace moiety::wire {

// Each type's fields, in their order on the wire. The structured bindings stop compiling when a struct
// gains a field that is not listed here.
#define MOIETY_FIELDS(Type, ...)                        \
  template <class T>                                    \
  requires std::is_same_v<std::remove_const_t<T>, Type> \
  auto Fields(T& value) {                               \
    auto& [__VA_ARGS__] = value;                        \
    return std::tie(__VA_ARGS__);                       \
  }
#define MOIETY_NAME(field) field

MOIETY_FIELDS(Range, first, count)
MOIETY_FIELDS(Split, part, parts)
MOIETY_FIELDS(Interval, activity, micro_batch, layer, start_ns, duration_ns)
MOIETY_FIELDS(Fingerprint::Sample, tensor, shape, digest)
MOIETY_FIELDS(Fingerprint, config, samples)
MOIETY_FIELDS(WeightDigest, tensor, checksum, is_whole)
MOIETY_FIELDS(WeightReads, expert_hits, expert_misses, expert_bytes, cache_hits, cache_misses, cache_bytes)
MOIETY_FIELDS(ExpertShard, layer, expert, slice)
MOIETY_FIELDS(LayerRoutes, ways, ranks)
MOIETY_FIELDS(ModelLimits, max_tokens, max_sequences, max_draft)
MOIETY_FIELDS(CacheGroup, kind, window, blocks)
MOIETY_FIELDS(CacheLayout, groups, blocks, draft_blocks)
MOIETY_FIELDS(PageTable, first_page, blocks)
MOIETY_FIELDS(StateSlot, position, blocks)
MOIETY_FIELDS(ChunkCache, tables, states, replayed_inputs, draft_inputs)
MOIETY_FIELDS(WeightOptions, precision, quantization, fp8_cache, fp8_activations)
MOIETY_FIELDS(ModelSource, path, dummy, layers, routing, weights, dispatch_type, unties_head, has_mtp_head,
              expert_memory, weight_cache_dir, overrides)
MOIETY_FIELDS(Role, stage, replica, slice)
MOIETY_FIELDS(Layout, stages, tensor_slices, expert_slices, limits, cache)
MOIETY_FIELDS(SamplingParams, MOIETY_SAMPLING_PARAMS(MOIETY_NAME))
MOIETY_FIELDS(Logprob, token, logprob, rank)
MOIETY_FIELDS(StepId, epoch, number)
MOIETY_FIELDS(Chunk, tokens, first_position, prompt_len, cache, outputs, embeddings, earlier_tokens, drafts,
              next_token)
MOIETY_FIELDS(SampleRequest, params, position, prompt_len, history, allowed, scored, draft, mtp_drafts,
              draft_logits)
MOIETY_FIELDS(Draw, token, logprobs)
MOIETY_FIELDS(ChunkResult, draws, logits, scores, mtp_draft)
MOIETY_FIELDS(Hello, version)
MOIETY_FIELDS(Dismissal, reason, is_error)
MOIETY_FIELDS(Welcome, source, fingerprint, heartbeat_ms, wants_identities)
MOIETY_FIELDS(Offer, host_name, host, machine, cores, pid, launcher_rank, expert_only, kernels, free_memory,
              memory_limit, build, model, checkpoint)
MOIETY_FIELDS(Probe, cores, threads, measures_speed, local_gpu_index, owns_cores)
MOIETY_FIELDS(Probed, threads, speed, kernels, gpu, free_gpu_memory)
MOIETY_FIELDS(Setup, rank, role, layout, meeting_host, traces)
MOIETY_FIELDS(Load, shards, urgent, reopens)
MOIETY_FIELDS(Loaded, role, shards, reads)
MOIETY_FIELDS(LoadVerdict, accepted)
MOIETY_FIELDS(LoadFailed, error)
MOIETY_FIELDS(Form, epoch, roles)
MOIETY_FIELDS(Gather, epoch, members, messages)
MOIETY_FIELDS(Formed, epoch)
MOIETY_FIELDS(Routes, layers, unneeded)
MOIETY_FIELDS(StepPlan, id, chunks, sample_requests, micro_batches, reports_load, mtp_passes, requests,
              left_out)
MOIETY_FIELDS(StepResult, id, chunks, shards_touched, expert_rows, step_us, waiting_us, expert_load,
              intervals, loaded_shards, reads)
MOIETY_FIELDS(ReadCache, ticket, blocks)
MOIETY_FIELDS(CacheRead, ticket, bytes)
MOIETY_FIELDS(WriteCache, ticket, blocks, bytes)
MOIETY_FIELDS(CacheWritten, ticket)
MOIETY_FIELDS(Abandon, epoch)
MOIETY_FIELDS(Broken, epoch, lost_rank, error)
MOIETY_FIELDS(Corrupted, epoch, sender)
MOIETY_FIELDS(Heartbeat, loaded_bytes, tasks, waits, epoch, awaited_rank, silence_ms, cached_bytes)
MOIETY_FIELDS(Failure, kind, message)

inline std::tuple<> Fields(const Rejoin&) { return {}; }

}  // namespace moiety::wire

MSGPACK_ADD_ENUM(moiety::Activity);
MSGPACK_ADD_ENUM(moiety::CacheKind);
MSGPACK_ADD_ENUM(moiety::ForcedRouting);
MSGPACK_ADD_ENUM(moiety::Precision);
MSGPACK_ADD_ENUM(moiety::DType);
MSGPACK_ADD_ENUM(moiety::Encoding);
MSGPACK_ADD_ENUM(moiety::Failure::Kind);

namespace msgpack {
MSGPACK_API_VERSION_NAMESPACE(MSGPACK_DEFAULT_API_NS) {
  namespace adaptor {

  template <class T>
  using IfHasFields = std::void_t<decltype(moiety::wire::Fields(std::declval<T&>()))>;

  template <class T>
  struct pack<T, IfHasFields<T>> {
    template <class Stream>
    packer<Stream>& operator()(packer<Stream>& out, const T& value) const {
      return out.pack(moiety::wire::Fields(value));
    }
  };

  template <class T>
  struct convert<T, IfHasFields<T>> {
    const msgpack::object& operator()(const msgpack::object& in, T& value) const {
      auto fields = moiety::wire::Fields(value);
      if (in.type != type::ARRAY || in.via.array.size != std::tuple_size_v<decltype(fields)>)
        throw type_error();
      in.convert(fields);
      return in;
    }
  };

  // A FloatBlock is packed as raw bytes: a msgpack array would cost 24 bytes a value to unpack.
  template <>
  struct pack<moiety::FloatBlock> {
    template <class Stream>
    packer<Stream>& operator()(packer<Stream>& out, const moiety::FloatBlock& rows) const {
      const std::uint32_t bytes = checked_get_container_size(rows.values.size() * sizeof(float));
      out.pack_bin(bytes);
      return bytes == 0 ? out : out.pack_bin_body(reinterpret_cast<const char*>(rows.values.data()), bytes);
    }
  };

  template <>
  struct convert<moiety::FloatBlock> {
    const msgpack::object& operator()(const msgpack::object& in, moiety::FloatBlock& rows) const {
      if (in.type != type::BIN || in.via.bin.size % sizeof(float) != 0) throw type_error();
      rows.values.resize(in.via.bin.size / sizeof(float));
      if (!rows.values.empty()) std::memcpy(rows.values.data(), in.via.bin.ptr, in.via.bin.size);
      return in;
    }
  };

  }  // namespace adaptor
}
}  // namespace msgpack

namespace moiety {
namespace {

struct StringStream {
  std::string bytes;
  void write(const char* data, std::size_t size) { bytes.append(data, size); }  // NOLINT: msgpack's name
};

template <std::size_t kIndex = 0>
Message DecodeBody(std::size_t index, const msgpack::object& body) {
  if constexpr (kIndex == std::variant_size_v<Message>) {
    throw msgpack::type_error();
  } else {
    if (index != kIndex) return DecodeBody<kIndex + 1>(index, body);
    std::variant_alternative_t<kIndex, Message> message;
    body.convert(message);
    return message;
  }
}

}  // namespace

std::string Encode(const Message& message) {
  StringStream stream;
  msgpack::packer packer(stream);
  packer.pack_array(2).pack(message.index());
  std::visit([&](const auto& body) { packer.pack(body); }, message);
  return std::move(stream.bytes);
}

Message Decode(std::string_view bytes) {
  try {
    // No container can have more items than the message has bytes.
    const std::size_t most = bytes.size();
    const msgpack::unpack_limit limits(most, most, most, most, most, /*depth=*/16);
    // The unpacked object refers to `bytes`, which saves a copy of a KV page.
    const auto refers = [](msgpack::type::object_type, std::size_t, void*) { return true; };
    const msgpack::object_handle root = msgpack::unpack(bytes.data(), bytes.size(), refers, nullptr, limits);
    if (root->type != msgpack::type::ARRAY || root->via.array.size != 2) throw msgpack::type_error();
    return DecodeBody(root->via.array.ptr[0].as<std::size_t>(), root->via.array.ptr[1]);
  } catch (const std::exception& error) {
    Fail("a control message of {} bytes cannot be decoded: {}", bytes.size(), error.what());
  }
}

Failure Failure::From(const std::exception& error) {
  if (dynamic_cast<const InvalidArgumentError*>(&error) != nullptr)
    return {Kind::kInvalidArgument, error.what()};
  if (dynamic_cast<const CheckpointError*>(&error) != nullptr) return {Kind::kCheckpoint, error.what()};
  if (dynamic_cast<const OutOfMemoryError*>(&error) != nullptr) return {Kind::kOutOfMemory, error.what()};
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return {Kind::kOutOfMemory, "out of memory"};
  return {Kind::kOther, error.what()};
}

void Failure::Throw(const std::string& who) const {
  if (kind == Kind::kInvalidArgument) throw InvalidArgumentError(message);
  if (kind == Kind::kCheckpoint) throw CheckpointError(message);
  if (kind == Kind::kOutOfMemory) Fail<OutOfMemoryError>("{}: {}", who, message);
  Fail<RankError>("{} failed: {}", who, message);
}

}  // namespace moiety
