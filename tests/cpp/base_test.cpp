// Tests of src/base: the thread pool, NUMA topology and control group limits.

#include <atomic>
#include <vector>

#include "base/error.h"
#include "base/host.h"
#include "base/thread_pool.h"
#include "base/topology.h"
#include "helpers.h"

namespace moiety::test {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceWithMoreThreadsThanCores) {
  ThreadPool pool(9);
  for (int loop = 0; loop < 3000; ++loop) {
    std::vector<int> runs(loop % 23);
    pool.ParallelFor(Count(runs),
                     [&](int task, int thread) { runs[task] += thread < pool.threads() ? 1 : 100; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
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
      text += fmt::format(":{} ", affinity.cores);
    }
    return text;
  };
  EXPECT_EQ(describe(1), "01:16 ");
  EXPECT_EQ(describe(2), "0:8 1:8 ");
  EXPECT_EQ(describe(3), "0:4 0:4 1:8 ");
  EXPECT_EQ(Topology("node:2 core:1 pu:1").Spread(6).back().cores, 1);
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
