#pragma once

#include <gtest/gtest.h>

#include <barrier>
#include <cstdlib>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "moiety/group.h"

namespace moiety::test {

// A fixture that runs ranks as threads of one process, on each transport. tests/python runs them as
// processes.
class ThreadRanks : public testing::TestWithParam<const char*> {
 protected:
  ThreadRanks() { setenv("MOIETY_TRANSPORT", GetParam(), 1); }

  void Run(int size, const std::function<void(const ep::Group&)>& body) {
    barrier_ = std::make_unique<std::barrier<>>(size);
    std::vector<std::string> messages(size);
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      const auto all_gather = [&, rank](const std::string& message, std::span<const int>) {
        messages[rank] = message;
        Barrier();
        std::vector<std::string> all = messages;
        Barrier();
        return all;
      };
      threads.emplace_back(body, ep::Group{rank, size, all_gather});
    }
  }

  void Barrier() { barrier_->arrive_and_wait(); }

 private:
  std::unique_ptr<std::barrier<>> barrier_;
};

#define MOIETY_ON_EACH_TRANSPORT(Suite)          \
  INSTANTIATE_TEST_SUITE_P(                      \
      On, Suite, testing::Values("auto", "ucx"), \
      [](const testing::TestParamInfo<const char*>& transport) { return transport.param; })

}  // namespace moiety::test
