#pragma once

#include <unistd.h>

#include <deque>
#include <iterator>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "catch.hpp"
#include "process.hpp"

namespace ccl::testing {

/// Processes of workers/rank_worker.cpp that belong together. That file explains the commands.
class WorkerJob {
 public:
  /// `common` is for all processes. The secret keeps jobs that run at once apart.
  explicit WorkerJob(Environment common = {}) : common_{std::move(common)} {
    common_.emplace("CCL_SECRET",
                    std::to_string(::getpid()) + "-" + std::to_string(std::random_device{}()));
    common_.emplace("CCL_TIMEOUT", "60");
  }

  /// With a process for each rank.
  WorkerJob(int size, const std::string& stack, const std::string& steps, Environment common = {})
      : WorkerJob{std::move(common)} {
    for (int rank = 0; rank < size; ++rank) start_rank(rank, size, stack, steps);
  }

  /// With ranks as threads for "in_process", and otherwise as processes.
  static WorkerJob over(const std::string& stack, int size, const std::string& steps,
                        const Environment& common = {}) {
    if (stack != "in_process") return {size, stack, steps, common};
    WorkerJob job{common};
    job.start("in_process local:" + std::to_string(size) + " " + steps);
    return job;
  }

  Process& start(const std::string& command, Environment own = {}) {
    own.insert(common_.begin(), common_.end());
    std::istringstream words{command};
    return processes_.emplace_back(
        "rank_worker", std::vector<std::string>{std::istream_iterator<std::string>{words}, {}},
        own);
  }

  Process& start_rank(int rank, int size, const std::string& stack, const std::string& steps,
                      Environment own = {}) {
    own.emplace("CCL_RANK", std::to_string(rank));
    own.emplace("CCL_SIZE", std::to_string(size));
    return start(stack + " launched " + steps, own);
  }

  /// In the order of starting.
  Process& operator[](int index) { return processes_.at(static_cast<std::size_t>(index)); }

  [[nodiscard]] std::string output() const {
    std::string all;
    for (const Process& process : processes_) all += process.output();
    return all;
  }

  /// Whether `rank` has printed a line that starts with `start` and has `words` in it.
  [[nodiscard]] bool said(int rank, const std::string& start, const std::string& words = {}) const {
    std::istringstream lines{output()};
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(prefix(rank) + start) && line.find(words) != std::string::npos) {
        return true;
      }
    }
    return false;
  }

  void check_said(int rank, const std::string& start, const std::string& words = {}) const {
    INFO(prefix(rank) << start << "..." << words << "\nis not in\n" << output());
    CHECK(said(rank, start, words));
  }

  /// Waits for the step `ready` in each process.
  void require_ready() {
    for (Process& process : processes_) {
      const bool ready = process.wait_for(": ready");
      INFO(output());
      REQUIRE(ready);
    }
  }

  /// Ends the step `pause`.
  void resume() {
    for (Process& process : processes_) process.close_input();
  }

  /// Waits for every process to end, in any way but a crash or a sanitizer's report.
  void require_end() {
    for (Process& process : processes_) {
      const int status = process.wait().value_or(-1);
      INFO("status " << status << "\n" << output());
      REQUIRE((status == 0 || status == 1 || status == 128 + SIGKILL));
      REQUIRE_FALSE(process.printed("Sanitizer"));
      REQUIRE_FALSE(process.printed("runtime error"));
      REQUIRE_FALSE(process.printed("threw: wrong"));
    }
  }

  void require_success(int size) {
    require_end();
    INFO(output());
    for (Process& process : processes_) REQUIRE(process.wait() == 0);
    for (int rank = 0; rank < size; ++rank) REQUIRE(said(rank, "done"));
  }

 private:
  static std::string prefix(int rank) { return "rank " + std::to_string(rank) + ": "; }

  Environment common_;
  std::deque<Process> processes_;
};

}  // namespace ccl::testing
