// Times a dispatch and its combine on two ranks: moiety beside the same work over MPI_Alltoallv.
//
//   mpirun -n 2 --bind-to core build/release/bin/exchange [TOKENS...]
//
// With MOIETY_TRANSPORT=ucx, the baseline is a plain TCP socket on loopback instead. Both sides send a token
// once per rank, fill the same layouts, sum with the same kernel, and must agree bit for bit.

#include <arpa/inet.h>
#include <fmt/format.h>
#include <mpi.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <numeric>
#include <random>

#include "base/file_descriptor.h"
#include "base/mapping.h"
#include "ep/library/rows.h"

namespace moiety::ep {
namespace {

constexpr int kRanks = 2;
constexpr int kHidden = 7168;
constexpr int kTopK = 8;
constexpr int kExperts = 256;
constexpr int kLocal = kExperts / kRanks;
constexpr std::int64_t kRowBytes = 2 * kHidden;

using Counts = std::array<int, kRanks>;
// Sends counts[r] bytes to rank r, from consecutive places, and receives likewise.
using AllToAll = std::function<void(const std::byte* out, Counts out_bytes, std::byte* in, Counts in_bytes)>;

void MpiAllToAll(const std::byte* out, Counts out_bytes, std::byte* in, Counts in_bytes) {
  const Counts out_at = {0, out_bytes[0]};
  const Counts in_at = {0, in_bytes[0]};
  MPI_Alltoallv(out, out_bytes.data(), out_at.data(), MPI_BYTE, in, in_bytes.data(), in_at.data(), MPI_BYTE,
                MPI_COMM_WORLD);
}

// A TCP connection between the two ranks on loopback, which serves as the baseline's all-to-all.
class Socket {
 public:
  explicit Socket(int rank) : rank_(rank), fd_(socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    if (rank == 0 && (bind(fd_.get(), generic, size) != 0 || listen(fd_.get(), 1) != 0))
      Fail("cannot listen");
    if (rank == 0) getsockname(fd_.get(), generic, &size);
    MPI_Bcast(&address, sizeof(address), MPI_BYTE, 0, MPI_COMM_WORLD);
    if (rank == 0) fd_ = FileDescriptor(accept(fd_.get(), nullptr, nullptr));
    if (rank == 1 && connect(fd_.get(), generic, size) != 0) Fail("cannot connect");
    const int on = 1;
    setsockopt(fd_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  }

  void Swap(const std::byte* out, std::int64_t out_bytes, std::byte* in, std::int64_t in_bytes) {
    const auto check = [](ssize_t count) {
      if (count == 0 || (count < 0 && errno != EAGAIN)) Fail("the socket failed");
      return std::max<ssize_t>(count, 0);
    };
    for (std::int64_t sent = 0, received = 0; sent < out_bytes || received < in_bytes;) {
      if (sent < out_bytes) sent += check(send(fd_.get(), out + sent, out_bytes - sent, MSG_DONTWAIT));
      if (received < in_bytes)
        received += check(recv(fd_.get(), in + received, in_bytes - received, MSG_DONTWAIT));
    }
  }

  void operator()(const std::byte* out, Counts out_bytes, std::byte* in, Counts in_bytes) {
    const int peer = 1 - rank_;
    CopyBytes(out + rank_ * out_bytes[0], out_bytes[rank_], in + rank_ * in_bytes[0]);
    Swap(out + peer * out_bytes[0], out_bytes[peer], in + peer * in_bytes[0], in_bytes[peer]);
  }

 private:
  int rank_;
  FileDescriptor fd_;
};

// One rank's inputs, and the arrays that a round trip fills. The experts are the identity.
struct Workload {
  Workload(Order kind, int count, int own_rank)
      : order(kind),
        tokens(count),
        rank(own_rank),
        capacity(std::int64_t{kRanks} * count * (kind == Order::kByExpert ? kLocal : 1)),
        rows(count * kRowBytes),
        ids(count * kTopK),
        weights(ids.size(), 0.125F),
        received(Mapping::Sparse(capacity * kRowBytes)),
        sources(capacity),
        received_ids(kind == Order::kByRank ? capacity * kTopK : 0),
        out(rows.size()),
        random(own_rank) {
    for (std::byte& byte : rows) byte = static_cast<std::byte>(random() % 64);
  }

  void Route() {
    std::array<std::int64_t, kExperts> all{};
    std::iota(all.begin(), all.end(), 0);
    for (std::int64_t token = 0; token < tokens; ++token) {
      std::sample(all.begin(), all.end(), &ids[token * kTopK], kTopK, random);
    }
  }

  std::byte* Received(std::int64_t row) const { return received.data() + row * kRowBytes; }

  Order order;
  int tokens;
  int rank;
  std::int64_t capacity;
  std::vector<std::byte> rows;
  std::vector<std::int64_t> ids;
  std::vector<float> weights;
  Mapping received;
  std::vector<std::int32_t> sources;
  std::vector<std::int64_t> received_ids;
  std::vector<std::byte> out;
  std::mt19937 random;
};

void RunMoiety(Buffer& buffer, Workload& work) {
  Counts active = {1, 1};
  const Peers peers{active};
  const DispatchShape shape{work.order, Element::kBF16, kHidden, kExperts, kTopK, work.tokens};
  const Bytes received(work.received.data(), work.received.size());
  const Dispatch dispatch = buffer.StartDispatch(
      shape, {.count = work.tokens, .rows = work.rows, .expert_ids = work.ids, .borrow_rows = true}, peers);
  buffer.FinishDispatch(dispatch, {received, {}, work.sources, work.received_ids}, peers);
  Results results{Element::kBF16, kHidden, received, /*borrow_rows=*/true, work.out};
  if (work.order == Order::kByExpert) {
    results.expert_ids = work.ids;
    results.weights = work.weights;
  }
  buffer.FinishCombine(buffer.StartCombine(dispatch, results, peers), peers);
}

// Dispatch and combine written over a plain all-to-all, to compare moiety with.
class Baseline {
 public:
  Baseline(Workload& work, AllToAll all_to_all)
      : work_(work),
        all_to_all_(std::move(all_to_all)),
        out_(Mapping::Sparse(kRowBytes * kRanks * kTopK * work.tokens)),
        in_(Mapping::Sparse(out_.size())),
        out_headers_(kRanks * work.tokens),
        in_headers_(kRanks * work.tokens) {}

  void Run() {
    SendTokens();
    if (work_.order == Order::kByExpert) {
      ReturnBySlot();
    } else {
      ReturnByRank();
    }
  }

 private:
  // The metadata that is sent beside each row. A fixed number go to each rank, unused ones with a token of
  // -1, so they carry the counts too.
  struct RowHeader {
    std::int32_t token = -1;
    std::int32_t ids[kTopK];
  };

  static Counts InBytes(Counts rows) {
    return {static_cast<int>(rows[0] * kRowBytes), static_cast<int>(rows[1] * kRowBytes)};
  }

  void SendTokens() {
    sent_ = received_ = {};
    std::ranges::fill(out_headers_, RowHeader{});
    for (int rank = 0, row = 0; rank < kRanks; ++rank) {
      for (int token = 0; token < work_.tokens; ++token) {
        const std::span ids = std::span(work_.ids).subspan(token * kTopK, kTopK);
        if (std::ranges::none_of(ids, [&](std::int64_t id) { return id / kLocal == rank; })) continue;
        RowHeader& header = out_headers_[rank * work_.tokens + sent_[rank]++];
        header.token = token;
        std::ranges::copy(ids, header.ids);
        CopyBytes(&work_.rows[token * kRowBytes], kRowBytes, out_.data() + row++ * kRowBytes);
      }
    }
    const int header_bytes = static_cast<int>(sizeof(RowHeader)) * work_.tokens;
    all_to_all_(reinterpret_cast<std::byte*>(out_headers_.data()), {header_bytes, header_bytes},
                reinterpret_cast<std::byte*>(in_headers_.data()), {header_bytes, header_bytes});
    for (int i = 0; i < Count(in_headers_); ++i)
      received_[i / work_.tokens] += in_headers_[i].token >= 0 ? 1 : 0;
    // With Order::kByRank, the rows arrive in their final place.
    all_to_all_(out_.data(), InBytes(sent_), work_.order == Order::kByRank ? work_.Received(0) : in_.data(),
                InBytes(received_));
  }

  void ReturnByRank() {
    all_to_all_(work_.Received(0), InBytes(received_), in_.data(), InBytes(sent_));
    Counts next = {};
    for (int token = 0; token < work_.tokens; ++token) {
      for (int rank = 0; rank < kRanks; ++rank) {
        if (next[rank] == sent_[rank] || out_headers_[rank * work_.tokens + next[rank]].token != token)
          continue;
        sum_.Add(in_.data() + (rank * sent_[0] + next[rank]++) * kRowBytes, 1);
      }
      sum_.Write(Element::kBF16, kHidden, &work_.out[token * kRowBytes]);
    }
  }

  void ReturnBySlot() {
    std::array<int, kLocal> filled{};
    Counts replies = {};
    places_.clear();
    for (int i = 0, row = 0; i < Count(in_headers_); ++i) {
      if (in_headers_[i].token < 0) continue;
      for (const int id : in_headers_[i].ids) {
        if (id / kLocal != work_.rank) continue;
        places_.push_back(std::int64_t{id % kLocal} * kRanks * work_.tokens + filled[id % kLocal]++);
        CopyBytes(in_.data() + row * kRowBytes, kRowBytes, work_.Received(places_.back()));
        work_.sources[places_.back()] = in_headers_[i].token;
        ++replies[i / work_.tokens];
      }
      ++row;
    }
    for (int i = 0; i < Count(places_); ++i)
      CopyBytes(work_.Received(places_[i]), kRowBytes, out_.data() + i * kRowBytes);
    Counts expected = {};
    for (const std::int64_t id : work_.ids) ++expected[id / kLocal];
    all_to_all_(out_.data(), InBytes(replies), in_.data(), InBytes(expected));
    Counts next = {0, expected[0]};
    for (int i = 0; i < Count(work_.ids); ++i) {
      sum_.Add(in_.data() + next[work_.ids[i] / kLocal]++ * kRowBytes, work_.weights[i]);
      if (i % kTopK == kTopK - 1) sum_.Write(Element::kBF16, kHidden, &work_.out[i / kTopK * kRowBytes]);
    }
  }

  Workload& work_;
  AllToAll all_to_all_;
  Mapping out_;
  Mapping in_;
  std::vector<RowHeader> out_headers_;
  std::vector<RowHeader> in_headers_;
  std::vector<std::int64_t> places_;
  Counts sent_{};
  Counts received_{};
  RowSum sum_;
};

// Runs `run` on both ranks, and returns the slower rank's time.
double Microseconds(const std::function<void()>& run) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto start = std::chrono::steady_clock::now();
  run();
  double elapsed =
      std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return elapsed;
}

// Returns the median, leaving out the first fifth as warm-up, in which memory is touched for the first time.
double Median(std::vector<double> times) {
  times.erase(times.begin(), times.begin() + Count(times) / 5);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void Compare(Buffer& buffer, Socket* socket, Order order, int tokens) {
  Workload work(order, tokens, buffer.rank());
  Baseline baseline(work, socket != nullptr ? AllToAll(std::ref(*socket)) : MpiAllToAll);
  // The memcpy baseline copies, once, as many bytes as a rank sends out and gets back.
  const std::int64_t bytes = tokens * kRowBytes * (kRanks + (order == Order::kByExpert ? kTopK : kRanks));
  const Mapping from = Mapping::Private(bytes);
  const Mapping to = Mapping::Private(bytes);
  std::memset(from.data(), 1, bytes);
  std::vector<double> ours;
  std::vector<double> theirs;
  std::vector<double> copies;
  std::vector<double> bare;
  for (int round = std::max(20'000 / tokens, 25); round > 0; --round) {
    work.Route();
    theirs.push_back(Microseconds([&] { baseline.Run(); }));
    const std::vector<std::byte> expected = work.out;
    std::ranges::fill(work.out, std::byte{0});
    ours.push_back(Microseconds([&] { RunMoiety(buffer, work); }));
    if (work.out != expected) Fail("moiety and the baseline disagree");
    copies.push_back(Microseconds([&] { std::memcpy(to.data(), from.data(), bytes); }));
    if (socket != nullptr)
      bare.push_back(Microseconds([&] { socket->Swap(from.data(), bytes / 2, to.data(), bytes / 2); }));
  }
  if (buffer.rank() != 0) return;
  fmt::print("{:<10}{:>7}{:>11.1f}{:>11.1f}{:>7.2f}{:>11.1f}",
             order == Order::kByExpert ? "per slot" : "per rank", tokens, Median(ours), Median(theirs),
             Median(theirs) / Median(ours), Median(copies));
  fmt::print("{}\n", bare.empty() ? "" : fmt::format("{:>13.1f}", Median(bare)));
}

std::vector<std::string> MpiAllGather(const std::string& message, std::span<const int>) {
  Counts sizes = {};
  const int size = Count(message);
  MPI_Allgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, MPI_COMM_WORLD);
  std::string both(sizes[0] + sizes[1], '\0');
  const Counts at = {0, sizes[0]};
  MPI_Allgatherv(message.data(), size, MPI_CHAR, both.data(), sizes.data(), at.data(), MPI_CHAR,
                 MPI_COMM_WORLD);
  return {both.substr(0, sizes[0]), both.substr(sizes[0])};
}

void Run(std::vector<int> token_counts) {
  Group group{.all_gather = MpiAllGather};
  MPI_Comm_rank(MPI_COMM_WORLD, &group.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &group.size);
  if (group.size != kRanks) Fail("run this on {} ranks", kRanks);
  Buffer buffer(group);
  std::optional<Socket> socket;
  if (buffer.PathTo(1 - group.rank) == Buffer::Path::kUcx) socket.emplace(group.rank);
  if (group.rank == 0) {
    fmt::print("Microseconds for a round trip\n{:<10}{:>7}{:>11}{:>11}{:>7}{:>11}{}\n", "rows back", "tokens",
               "moiety", socket ? "socket" : "MPI", "ratio", "memcpy", socket ? "  bytes alone" : "");
  }
  if (token_counts.empty()) token_counts = {1, 8, 128, 2048};
  for (const Order order : {Order::kByExpert, Order::kByRank}) {
    for (const int tokens : token_counts) {
      RequireRange("the number of tokens", tokens, 1, 4096);
      Compare(buffer, socket ? &*socket : nullptr, order, tokens);
    }
  }
}

}  // namespace
}  // namespace moiety::ep

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    std::vector<int> token_counts;
    for (int i = 1; i < argc; ++i) token_counts.push_back(std::stoi(argv[i]));
    moiety::ep::Run(token_counts);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
