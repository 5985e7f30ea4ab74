// Tests of src/base: the thread pool, NUMA topology and control group limits.

#include <fmt/ranges.h>
#include <sched.h>

#include <atomic>
#include <latch>
#include <vector>

#include "base/error.h"
#include "base/host.h"
#include "base/thread_pool.h"
#include "base/topology.h"
#include "helpers.h"

namespace moiety::test {
namespace {

void ExpectEveryTaskToRunOnce(ThreadPool& pool, int loops) {
  for (int loop = 0; loop < loops; ++loop) {
    std::vector<int> runs(loop % 53);
    pool.ParallelFor(Count(runs),
                     [&](int task, int thread) { runs[task] += thread < pool.threads() ? 1 : 100; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

TEST(ThreadPool, RunsEveryTaskOnceWithMoreThreadsThanCores) {
  ThreadPool pool(19);
  ExpectEveryTaskToRunOnce(pool, 2000);
}

TEST(ThreadPool, KeepsWorkingWhenItsCoresAreNotItsOwn) {
  std::vector<Core> cores(7, Topology().Spread(1).front().cores.front());
  for (int i = 0; i < Count(cores); ++i) cores[i].cache = i / 3;
  ThreadPool pool(Count(cores), cores);
  ExpectEveryTaskToRunOnce(pool, 500);
}

TEST(ThreadPool, PinsItsHelpersOnlyIfEachHasACore) {
  const auto allowed_cpus = [] {
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof(cpus), &cpus);
    return CPU_COUNT(&cpus);
  };
  const std::vector<Core> cores(2, Core{{sched_getcpu()}});
  for (const int threads : {2, 3}) {
    ThreadPool pool(threads, cores);
    std::vector<int> allowed(threads);
    std::latch all_running(threads);
    pool.ParallelFor(threads, [&](int, int thread) {
      allowed[thread] = allowed_cpus();
      all_running.arrive_and_wait();
    });
    EXPECT_EQ(allowed[0], allowed_cpus());
    EXPECT_EQ(allowed[1], threads == 2 ? 1 : allowed_cpus());
  }
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  ThreadPool pool(3);
  std::atomic<int> runs = 0;
  const auto failing = [&](int task, int) {
    if (task == 7) Fail("task {}", task);
  };
  EXPECT_TRUE(Throws<Error>([&] { pool.ParallelFor(20, failing); }, "task 7"));
  pool.ParallelFor(20, [&](int, int) { ++runs; });
  EXPECT_EQ(runs, 20);
}

TEST(Topology, SpreadsRanksOverNodesAndPhysicalCores) {
  const auto describe = [](int ranks) {
    std::string text;
    for (const Affinity& affinity : Topology("node:2 core:8 pu:2").Spread(ranks)) {
      for (const int node : affinity.nodes) text += std::to_string(node);
      text += fmt::format(":{} ", affinity.threads());
    }
    return text;
  };
  EXPECT_EQ(describe(1), "01:16 ");
  EXPECT_EQ(describe(2), "0:8 1:8 ");
  EXPECT_EQ(describe(3), "0:4 0:4 1:8 ");
  EXPECT_EQ(Topology("node:2 core:1 pu:1").Spread(6).back().threads(), 1);
}

TEST(Topology, GivesEachRankCoresOfItsOwn) {
  std::string text;
  for (const Affinity& affinity : Topology("node:2 l3:2 core:2 pu:2").Spread(3)) {
    for (const Core& core : affinity.cores)
      text += fmt::format("{}@{} ", fmt::join(core.cpus, ","), core.cache);
    text += "| ";
  }
  EXPECT_EQ(text, "0,1@0 2,3@0 | 4,5@4 6,7@4 | 8,9@8 10,11@8 12,13@12 14,15@12 | ");
  EXPECT_TRUE(Topology("node:1 core:2 pu:2").Spread(3).front().cores.empty());
}

TEST(Host, ObeysTheTightestControlGroup) {
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   800 kB\n");
  EXPECT_EQ(AvailableMemory(root.path()), 800 * 1024);
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);

  root.Write("proc/self/cgroup", "0::/pod/job\n");
  root.Write("sys/fs/cgroup/pod/memory.max", "5000\n");
  root.Write("sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 1000\nfile 3000\n");
  root.Write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  root.Write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  root.Write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(AvailableMemory(root.path()), 4000);
  EXPECT_EQ(CpuQuota(root.path()), 3);
}

TEST(Host, ObeysControlGroupsOfVersion1) {
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemAvailable: 800 kB\n");
  root.Write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/pod/job\n3:memory:/pod\n0::/\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);

  // A container sees its own group as the root.
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "800000\n");
  EXPECT_EQ(CpuQuota(root.path()), 8);

  root.Write("sys/fs/cgroup/cpu/pod/job/cpu.cfs_quota_us", "75000\n");
  root.Write("sys/fs/cgroup/cpu/pod/job/cpu.cfs_period_us", "50000\n");
  root.Write("sys/fs/cgroup/memory/pod/memory.limit_in_bytes", "5000\n");
  root.Write("sys/fs/cgroup/memory/pod/memory.stat", "rss 7\ntotal_rss 1000\n");
  EXPECT_EQ(CpuQuota(root.path()), 2);
  EXPECT_EQ(AvailableMemory(root.path()), 4000);
}

}  // namespace
}  // namespace moiety::test
