#pragma once

#include <sys/socket.h>

#include <ccl/detail/os/socket.hpp>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace ccl::testing {

struct OwnSocket {
  int descriptor;
  detail::SocketAddress address;
  bool listens;
};

/// Standard input and output aside, which a launcher may have made sockets.
inline std::vector<OwnSocket> own_sockets() {
  std::vector<OwnSocket> sockets;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    const int descriptor = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    if (descriptor > 2 &&
        ::getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) == 0) {
      sockets.push_back({descriptor, detail::local_address(descriptor), listens != 0});
    }
  }
  return sockets;
}

/// What this process holds of the things that a communicator takes.
struct Resources {
  int descriptors = 0;
  /// The library's own.
  int threads = 0;
  int shared_mappings = 0;

  static Resources now() {
    Resources held;
    for ([[maybe_unused]] const auto& entry :
         std::filesystem::directory_iterator{"/proc/self/fd"}) {
      ++held.descriptors;
    }
    // A thread that nobody names, such as a sanitizer's, has the program's name.
    std::string program;
    std::ifstream{"/proc/self/comm"} >> program;
    for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
      std::string name;
      std::ifstream{task.path() / "comm"} >> name;
      held.threads += name.starts_with("ccl-") && name != program ? 1 : 0;
    }
    std::ifstream maps{"/proc/self/maps"};
    for (std::string line; std::getline(maps, line);) {
      held.shared_mappings += line.find("memfd:ccl") != std::string::npos ? 1 : 0;
    }
    return held;
  }

  friend bool operator==(const Resources&, const Resources&) = default;
};

}  // namespace ccl::testing
