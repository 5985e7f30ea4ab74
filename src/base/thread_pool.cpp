#include "base/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/futex.h"

namespace moiety {
namespace {

// How long a thread with a core of its own spins. A yield is a system call, which delays a short loop.
constexpr std::chrono::microseconds kSpinTime{50};
// How long a thread yields before it sleeps. Longer than the gap between two operations of a step, so that
// threads sleep only when the rank idles.
constexpr std::chrono::microseconds kYieldTime{1000};

constexpr int kMostInTeam = 8;

// A refusal leaves the thread where it may run already, which costs only speed.
void Pin(std::thread& thread, const Core& core) {
  std::vector<cpu_set_t> sets(std::ranges::max(core.cpus) / CPU_SETSIZE + 1);
  const std::size_t bytes = sets.size() * sizeof(cpu_set_t);
  for (const int cpu : core.cpus) CPU_SET_S(cpu, bytes, sets.data());
  pthread_setaffinity_np(thread.native_handle(), bytes, sets.data());
}

}  // namespace

ThreadPool::ThreadPool(int threads, std::span<const Core> cores)
    : runs_(threads), owns_cores_(Count(cores) == threads) {
  FormTeams(cores);
  try {
    for (int thread = 1, team = 0; thread < threads; ++thread) {
      if (thread == teams_[team].threads.end()) ++team;
      helpers_.emplace_back(&ThreadPool::Help, this, thread, team);
      if (owns_cores_) Pin(helpers_.back(), cores[thread]);
    }
  } catch (const std::system_error& error) {
    Stop();
    Fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::FormTeams(std::span<const Core> cores) {
  for (int thread = 0; thread < threads(); ++thread) {
    const bool is_first = thread == 0 || teams_.back().threads.count == kMostInTeam ||
                          (owns_cores_ && cores[thread].cache != cores[thread - 1].cache);
    if (is_first) teams_.emplace_back().threads.first = thread;
    ++teams_.back().threads.count;
  }
}

void ThreadPool::Stop() {
  // A forked child has the helpers' handles but not their threads. It can neither join nor destroy them.
  if (process_.forked()) std::ignore = new std::vector(std::exchange(helpers_, {}));
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

template <class Ready>
bool ThreadPool::AwaitBriefly(const Ready& ready) const {
  return (owns_cores_ && SpinUntil(ready, kSpinTime)) || YieldUntil(ready, kYieldTime);
}

void ThreadPool::Run(Loop loop, Task task) {
  if (loop.tasks <= 1 || helpers_.empty()) {
    for (int i = 0; i < loop.tasks; ++i, CountProgress()) task(i, 0);
    return;
  }
  // The tasks are spread evenly even if they are fewer than the threads, since each L3 has a limited share of
  // the memory's bandwidth. Thread 0 always has one.
  const auto first_task = [&](std::int64_t thread) {
    return static_cast<std::uint64_t>(CeilDiv<std::int64_t>(thread * loop.tasks, threads()));
  };
  const auto tasks_of = [&](const Team& team) {
    return static_cast<int>(first_task(team.threads.end()) - first_task(team.threads.first));
  };
  // A thread that is late from the last loop may claim a task as soon as it is stored, so the counts go
  // first.
  task_ = &task;
  unfinished_teams_.store(static_cast<int>(std::ranges::count_if(teams_, tasks_of)),
                          std::memory_order_relaxed);
  for (Team& team : teams_) {
    team.unfinished.store(tasks_of(team), std::memory_order_relaxed);
    team.open_runs.store(std::min(tasks_of(team), team.threads.count), std::memory_order_relaxed);
  }
  for (int thread = 0; thread < threads(); ++thread) {
    const std::uint64_t first = first_task(thread);
    const std::uint64_t end = first_task(thread + 1);
    if (end > first) runs_[thread].end_and_next.store(end << 32 | first, std::memory_order_release);
  }
  ++loops_;
  loops_.notify_all();

  RunTasks(0, 0);
  if (!AwaitBriefly([&] { return unfinished_teams_ == 0; })) {
    for (int left = unfinished_teams_; left != 0; left = unfinished_teams_) unfinished_teams_.wait(left);
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::Help(int thread, int team) {
  for (unsigned seen = 0; !stopping_;) {
    if (!AwaitBriefly([&] { return loops_ != seen; })) loops_.wait(seen);
    seen = loops_;
    RunTasks(thread, team);
  }
}

void ThreadPool::RunTasks(int thread, int own_team) {
  const int place = thread - teams_[own_team].threads.first;
  for (int t = 0; t < Count(teams_) && unfinished_teams_ != 0; ++t) {
    Team& team = teams_[(own_team + t) % Count(teams_)];
    int done = 0;
    for (int i = 0; i < team.threads.count && team.open_runs != 0; ++i)
      done += Drain(team, runs_[team.threads.first + (place + i) % team.threads.count], thread);
    if (done > 0 && (team.unfinished -= done) == 0 && --unfinished_teams_ == 0)
      unfinished_teams_.notify_one();
  }
}

int ThreadPool::Drain(Team& team, TaskRun& run, int thread) {
  const auto has_task = [](std::uint64_t state) { return static_cast<std::uint32_t>(state) < state >> 32; };
  // Reading before claiming keeps the cache line of a finished run shared between cores.
  for (int done = 0;; ++done) {
    if (!has_task(run.end_and_next.load(std::memory_order_relaxed))) return done;
    const std::uint64_t claim = run.end_and_next++;
    if (!has_task(claim)) return done;
    if (!has_task(claim + 1)) --team.open_runs;
    if (thread == 0) CountProgress();
    try {
      (*task_)(static_cast<int>(static_cast<std::uint32_t>(claim)), thread);
    } catch (...) {
      const std::lock_guard lock(error_mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }
}

}  // namespace moiety
