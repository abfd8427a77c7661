#pragma once

#include <sys/mman.h>

#include "../os/random.hpp"
#include "../socket/connection.hpp"
#include "reporter.hpp"

namespace ccl::inline v1::detail {

/// Answers `ccl-status` for a communicator and its splits. It listens on no socket: the tool finds
/// the StatusMarker in /proc and writes to a pipe there, and the rank then connects to the tool.
/// Only the control thread uses it.
class StatusServer {
 public:
  StatusServer(EventLoop& loop, const WaitTotals& totals) : reporter{totals}, loop_{loop} {}

  Reporter reporter;

  /// Lets the tool find this rank. Returns false, with errno set, if the system does not allow it.
  /// Any rank can ask the others, so one that `is_optional` takes only spare descriptors.
  [[gnu::cold]] bool open(const ControlPlane& control, bool is_optional) noexcept {
    Descriptor pipe = open_pipe();
    if (is_optional && 8 * static_cast<std::size_t>(pipe.get()) > descriptor_limit()) return true;
    struct stat status{};
    if (!pipe || ::fstat(pipe.get(), &status) != 0) return false;
    greeting_ = {static_cast<std::int64_t>(control.attribution().id() >> 1),
                 control.attribution().job_rank(control.rank())};
    const std::string name = StatusMarker{.family = greeting_.family,
                                          .rank = control.rank(),
                                          .job_rank = greeting_.job_rank,
                                          .size = control.size(),
                                          .pipe = pipe.get(),
                                          .pipe_inode = static_cast<std::int64_t>(status.st_ino)}
                                 .to_string();
    marker_ = ForkWatch::close_on_fork([&] { return ::memfd_create(name.c_str(), MFD_CLOEXEC); });
    if (!marker_) return false;
    pipe_ = std::move(pipe);
    watch_ = loop_.watch(pipe_.get(), EPOLLIN, [this](std::uint32_t) noexcept { call_back(); });
    return true;
  }

  void on_report(std::uint64_t survey, ByteView report) noexcept {
    for (Client& client : clients_) {
      if (client.survey == survey) send_report(client, report);
    }
  }

 private:
  struct Client {
    std::uint64_t communicator = 0;
    std::optional<std::uint64_t> survey;
    std::optional<Connection> connection;
    Timer timeout;
  };

  static constexpr std::size_t max_clients = 8;
  static constexpr std::chrono::seconds client_timeout{5};
  static constexpr std::size_t max_request_bytes = 256;

  /// Opening an end through /proc gives one descriptor for both, so the pipe never hangs up.
  static Descriptor open_pipe() {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) return {};
    const Descriptor reader{ends[0]};
    const Descriptor writer{ends[1]};
    const std::string path = text("/proc/self/fd/{}", reader.get());
    return ForkWatch::close_on_fork(
        [&] { return ::open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC); });
  }

  static void send_report(Client& client, ByteView report) noexcept {
    client.connection->send(Encoder{}.value(StatusFrame::report).raw(report).take());
  }

  [[gnu::cold]] void call_back() noexcept {
    std::uint64_t number = 0;
    if (::read(pipe_.get(), &number, sizeof number) != sizeof number) return;
    if (clients_.size() == max_clients) return;
    SocketAttempt attempt = connect_to(status_tool_address(number));
    if (!attempt.socket || !peer_is_same_user(attempt.socket.get())) return;
    const auto client = clients_.emplace(clients_.end());
    const auto drop = [this, client]() noexcept { clients_.erase(client); };
    client->timeout = loop_.after(client_timeout, drop);
    client->connection.emplace(
        loop_, std::move(attempt.socket), max_request_bytes,
        [this, client](ByteView request) noexcept { on_request(*client, request); }, drop);
    greet(*client);
  }

  void greet(Client& client) const noexcept {
    const Reporter::Source* const source =
        find_in(reporter.sources, [](const Reporter::Source& one) { return one.is_in_use(); });
    if (source == nullptr) return client.connection->send(pack(greeting_));
    const Attribution& names = source->control.attribution();
    client.communicator = names.id();
    client.connection->send(pack(StatusGreeting{greeting_.family, greeting_.job_rank, names.id(),
                                                source->control.size(), names.name()}));
    send_report(client, reporter.report(*source));
  }

  [[gnu::cold]] void on_request(Client& client, ByteView request) const noexcept {
    const Reporter::Source* const source = reporter.find(client.communicator);
    Decoder in{request};
    std::vector<int> ranks;
    if (source == nullptr || !unpack(in, ranks)) return;
    if (client.survey) {
      for (const int rank : ranks) source->survey.ask_directly(*client.survey, rank);
      return;
    }
    const Result<Key> id = random_key();
    if (!id) return;
    client.survey = (*id)[0];
    source->survey.start(*client.survey);
    const Attribution& names = source->control.attribution();
    for (int rank = 0; rank < source->control.size(); ++rank) {
      client.connection->send(
          pack(StatusFrame::member, StatusMember{rank, names.job_rank(rank), names.peer(rank),
                                                 source->control.is_gone(rank)}));
    }
  }

  EventLoop& loop_;
  StatusGreeting greeting_;
  Descriptor marker_;
  Descriptor pipe_;
  Watch watch_;
  std::list<Client> clients_;
};

}  // namespace ccl::inline v1::detail
