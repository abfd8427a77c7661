#pragma once

#include "../os/socket.hpp"
#include "launcher_variables.hpp"
#include "name_service.hpp"

namespace ccl::inline v1::detail {

/// MPICH's name service, through version 1 of the PMI wire protocol: one line of `key=value` words
/// for each request and reply. The socket is inherited, and the MPI library shares it.
class Pmi final : public NameService {
 public:
  [[gnu::cold]] MaybeError connect(const Variables& environment,
                                   std::chrono::milliseconds timeout) {
    timeout_ = timeout;
    socket_ = static_cast<int>(parse_digits(environment.value_of("PMI_FD")).value_or(-1));
    inode_ = inode_of(socket_);
    if (!leads_to_mpirun()) {
      return invalid_argument(
          "PMI_FD does not lead to mpirun, as after MPI_Finalize or under a wrapper that closes "
          "it");
    }
    if (const auto reply = request("init pmi_version=1 pmi_subversion=1"); !reply)
      return reply.error();
    on_clean_exit([socket = socket_, inode = inode_] {
      // A static object's destructor may still call MPI_Finalize, which closes the socket.
      static const ExitHook& hook [[maybe_unused]] = *new ExitHook{[socket, inode] {
        Pmi last;
        last.socket_ = socket;
        if (inode_of(socket) == inode) (void)last.request("finalize");
        return std::shared_ptr<Latch>{};
      }};
    });
    const Result<std::string> reply = request("get_my_kvsname");
    if (!reply) return reply.error();
    service_ = text("ccl-{}", value_in(*reply, "kvsname"));
    return {};
  }

  [[gnu::cold]] MaybeError publish(const std::string& word) override {
    const Result<std::string> reply =
        request(text("publish_name service={} port={}", service_, word));
    if (!reply) return reply.error();
    if (succeeded(*reply)) return {};
    return invalid_argument("mpirun would not publish rank 0's address ({})", excerpt(*reply));
  }

  [[gnu::cold]] Result<std::string> look_up() override {
    const Result<std::string> reply = request(text("lookup_name service={}", service_));
    if (!reply) return reply.error();
    return std::string{succeeded(*reply) ? value_in(*reply, "port") : ""};
  }

 private:
  static ino_t inode_of(int descriptor) {
    struct stat status{};
    return ::fstat(descriptor, &status) == 0 ? status.st_ino : 0;
  }

  /// A descriptor that was closed may have been reused, and must not be written to then. mpirun's
  /// is a socket pair, which has no name, from before this process began.
  [[nodiscard]] bool leads_to_mpirun() const {
    sockaddr_un peer{};
    socklen_t size = sizeof peer;
    return ::getpeername(socket_, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
           size == sizeof(sa_family_t) && socket_peer_process(socket_) != ::getpid();
  }

  static std::string_view value_in(std::string_view reply, std::string_view key) {
    while (!reply.empty()) {
      std::string_view word = take_until(reply, ' ');
      if (take_until(word, '=') == key) return word;
    }
    return {};
  }

  static bool succeeded(std::string_view reply) {
    return value_in(reply, "rc").find_first_not_of('0') == std::string_view::npos;
  }

  [[nodiscard, gnu::cold]] Result<std::string> request(std::string_view command) const {
    const std::string line = text("cmd={}\n", command);
    const Clock::time_point deadline = deadline_after(timeout_);
    std::string reply;
    bool open = send_some(socket_, bytes_of(line)).bytes == line.size();
    while (open && !reply.ends_with('\n') && poll_until(socket_, POLLIN, deadline)) {
      std::array<char, 1024> chunk{};
      const SocketTransfer received =
          receive_some(socket_, std::as_writable_bytes(std::span{chunk}));
      reply.append(chunk.data(), received.bytes);
      open = !received.ended;
    }
    if (reply.ends_with('\n')) return std::string{trimmed(reply)};
    return invalid_argument("mpirun {} PMI_FD", open ? "does not answer on" : "has closed");
  }

  int socket_ = -1;
  ino_t inode_ = 0;
  std::chrono::milliseconds timeout_{5000};
  std::string service_;
};

}  // namespace ccl::inline v1::detail
