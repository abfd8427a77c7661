#pragma once

#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <string>
#include <thread>

#include "../support/own_resources.hpp"
#include "checked_calls.hpp"
#include "speech.hpp"

// What a worker does to its own process.
namespace ccl::testing {

inline void wait_until(const std::function<bool()>& condition, const std::string& what) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{60};
  // Many ranks that poll often would starve each other.
  for (int pause = 2; !condition(); pause = std::min(2 * pause, 50)) {
    expect(std::chrono::steady_clock::now() < deadline, what);
    std::this_thread::sleep_for(std::chrono::milliseconds{pause});
  }
}

inline void wait_for_end_of_input() {
  char ignored = 0;
  for (ssize_t count = 1; count > 0 || (count < 0 && errno == EINTR);) {
    count = ::read(STDIN_FILENO, &ignored, 1);
  }
}

inline void list_sockets(int rank) {
  for (const OwnSocket& socket : own_sockets()) {
    say(rank,
        text("{}{}", socket.listens ? "listens at " : "connected at ", socket.address.to_string()));
  }
}

/// A receive buffer that shrinks after the handshake makes TCP drop packets, so only listeners get
/// one, which they hand down.
inline void narrow_sockets(int bytes) {
  for (const OwnSocket& socket : own_sockets()) {
    for (const int option : {SO_SNDBUF, SO_RCVBUF}) {
      if (option == SO_RCVBUF && !socket.listens) continue;
      expect(::setsockopt(socket.descriptor, SOL_SOCKET, option, &bytes, sizeof bytes) == 0,
             "socket buffer");
    }
  }
}

inline void apply_descriptor_limit() {
  const char* const count = std::getenv("RANK_WORKER_DESCRIPTORS");
  if (count == nullptr) return;
  const rlimit limit{std::stoul(count), std::stoul(count)};
  expect(::setrlimit(RLIMIT_NOFILE, &limit) == 0, "descriptor limit");
  // The limit also bounds the descriptors in flight, but not for the privileged.
  __user_cap_header_struct self{_LINUX_CAPABILITY_VERSION_3, 0};
  const std::array<__user_cap_data_struct, 2> none{};
  expect(::syscall(SYS_capset, &self, none.data()) == 0, "capabilities");
}

/// Thousands a second, none of which restarts a system call.
inline void start_signal_storm() {
  struct sigaction action{};
  action.sa_handler = [](int) {};
  const itimerval often{{0, 300}, {0, 300}};
  expect(
      ::sigaction(SIGALRM, &action, nullptr) == 0 && ::setitimer(ITIMER_REAL, &often, nullptr) == 0,
      "timer");
}

/// As container runtimes do.
inline void forbid_process_vm_calls() {
  std::array<sock_filter, 5> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_readv, 2, 0),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_writev, 1, 0),
                                    BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
                                    BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM)}};
  const sock_fprog filter{rules.size(), rules.data()};
  expect(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
             ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0,
         "seccomp");
}

/// Before the rank joins, as its environment asks.
inline void prepare_process() {
  apply_descriptor_limit();
  if (std::getenv("RANK_WORKER_SIGNALS") != nullptr) start_signal_storm();
  if (std::getenv("RANK_WORKER_SECCOMP") != nullptr) forbid_process_vm_calls();
}

/// A child that lives, whatever becomes of the rank, until the test ends the input.
inline void fork_loader(int rank) {
  const pid_t child = ::fork();
  expect(child >= 0, "fork");
  if (child != 0) return;
  say(rank, text("the child has {} sockets and {} shared mappings", own_sockets().size(),
                 Resources::now().shared_mappings));
  wait_for_end_of_input();
  ::_exit(0);
}

/// Like `fork_loader`, but behind the C library's back, so the child keeps every socket.
inline void clone_loader() {
  const long child = ::syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
  expect(child >= 0, "clone");
  if (child != 0) return;
  wait_for_end_of_input();
  ::_exit(0);
}

inline void run_in_child(const std::function<void()>& body) {
  const pid_t child = ::fork();
  expect(child >= 0, "fork");
  if (child == 0) {
    body();
    std::exit(0);
  }
  int status = -1;
  expect(::waitpid(child, &status, 0) == child && status == 0, "status of the child");
}

}  // namespace ccl::testing
