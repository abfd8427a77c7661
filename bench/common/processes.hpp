#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <ccl/ccl.hpp>
#include <ccl/detail/os/descriptor.hpp>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <system_error>
#include <vector>

namespace bench {

inline void require_system(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error{errno, std::generic_category(), call};
}

/// Forked processes, none of which outlives this object or this process.
class Children {
 public:
  Children() = default;
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children() {
    for (const pid_t child : children_) ::kill(child, SIGKILL);
    wait();
  }

  /// `body` returns whether it succeeded. The caller must have no other threads.
  template <class Body>
  void start(const Body& body) {
    const pid_t parent = ::getpid();
    const pid_t child = ::fork();
    require_system(child >= 0, "fork");
    if (child > 0) return children_.push_back(child);
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != parent) ::_exit(1);
    try {
      ::_exit(body() ? 0 : 1);
    } catch (const std::exception& error) {
      (void)std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.what());
      ::_exit(1);
    }
  }

  /// Returns whether all succeeded.
  bool wait() noexcept {
    bool succeeded = true;
    for (const pid_t child : children_) {
      int status = 0;
      if (::waitpid(child, &status, 0) != child || status != 0) succeeded = false;
    }
    children_.clear();
    return succeeded;
  }

  /// Like `wait`, but returns as soon as one has failed. The process must have no other children.
  bool wait_unless_one_fails() noexcept {
    int status = 0;
    while (status == 0 && !children_.empty()) {
      const pid_t child = ::wait(&status);
      if (child < 0) return false;
      std::erase(children_, child);
    }
    return status == 0;
  }

 private:
  std::vector<pid_t> children_;
};

/// Runs `body(comm)` as rank 0 here and as the other ranks in forked processes, and returns whether
/// it returned true in all.
template <class Body>
bool run_processes(int ranks, const ccl::Config& config, const Body& body) {
  const auto join = [&](const ccl::UniqueId& id, int rank) {
    ccl::Communicator<> comm{id, rank, ranks, config};
    return body(comm);
  };

  // Generating the ID starts a thread, so it comes after the forks and reaches them by a pipe.
  std::array<int, 2> ends{};
  require_system(::pipe(ends.data()) == 0, "pipe");
  const ccl::detail::Descriptor reader{ends[0]};
  const ccl::detail::Descriptor writer{ends[1]};
  ccl::UniqueId id;
  Children children;
  for (int rank = 1; rank < ranks; ++rank) {
    children.start([&] {
      require_system(::read(reader.get(), &id, sizeof id) == sizeof id, "reading the ID");
      return join(id, rank);
    });
  }
  id = ccl::UniqueId::generate(config);
  for (int rank = 1; rank < ranks; ++rank) {
    require_system(::write(writer.get(), &id, sizeof id) == sizeof id, "writing the ID");
  }
  const bool succeeded = join(id, 0);
  return children.wait() && succeeded;
}

}  // namespace bench
