#pragma once

#include "../fault/call_record.hpp"
#include "../util/strings.hpp"

// What `ccl-status` and the ranks tell each other.

namespace ccl::inline v1::detail {

/// The name of an empty memfd, by which the tool finds a rank in /proc. The kernel shows a
/// process's descriptors only to its own user, and does so even while it is stopped.
struct StatusMarker {
  static constexpr std::string_view prefix = "ccl-status ";
  /// Rises with any change to this file.
  static constexpr std::int64_t current_version = 3;

  std::int64_t version = current_version;
  /// Identifies the communicator and its splits.
  std::int64_t family = 0;
  std::int64_t rank = 0;
  std::int64_t job_rank = 0;
  std::int64_t size = 0;
  /// The descriptor and the inode of the pipe to which the tool writes the number of its socket.
  std::int64_t pipe = 0;
  std::int64_t pipe_inode = 0;

  [[nodiscard]] std::string to_string() const {
    return text("{}{} {} {} {} {} {} {} ", prefix, version, family, rank, job_rank, size, pipe,
                pipe_inode);
  }

  /// `name` is what follows the prefix. A field that cannot be read is negative.
  static StatusMarker parse(std::string_view name) {
    const auto next = [&] { return parse_digits(take_until(name, ' ')).value_or(-1); };
    return {next(), next(), next(), next(), next(), next(), next()};
  }
};

/// Returns the address at which the tool waits for the ranks that it has called.
inline SocketAddress status_tool_address(std::uint64_t number) {
  return SocketAddress::unix_name(text("ccl-status-{:x}", number));
}

/// A rank's first frame. The tool answers with lists of ranks: an empty one for a survey of all, or
/// a few that are to be asked directly.
struct StatusGreeting {
  std::int64_t family = 0;
  int job_rank = 0;
  /// The oldest communicator of the family that is in use. The size is 0 if there is none.
  std::uint64_t communicator = 0;
  int size = 0;
  std::string name{};

  void serialize(Archive& archive) { archive(family, job_rank, communicator, size, name); }
};

/// Each further frame starts with this.
enum class StatusFrame : std::uint8_t { member, report };

/// What any rank can say of another without asking it.
struct StatusMember {
  int rank = 0;
  int job_rank = 0;
  Peer peer{};
  bool is_gone = false;

  void serialize(Archive& archive) {
    archive(rank, job_rank, peer.host_name, peer.pid, peer.process, peer.pci_bus_id, is_gone);
  }
};

/// What a rank says of itself, for a communicator and its splits.
struct RankReport {
  struct Total {
    std::int64_t job_rank;
    Clock::duration waited;
  };

  int rank = 0;
  /// The waits that have lasted long enough for the Diagnosis.
  std::list<RankWait> waits{};
  /// Whether any of them holds up a thread or a stream, and is not just a pending request.
  bool is_blocked = false;
  std::optional<CallRecord> latest_call{};
  std::string latest_communicator{};
  /// The job rank for which a host call is waiting, however briefly. It is -1 for any source.
  std::optional<int> awaited{};
  Clock::duration awaited_for{};
  MaybeError failure{};
  /// It is set while the rank is in `shrink`.
  std::optional<std::vector<int>> excluded_in_shrink{};
  /// The rank's neighbours that have died or left.
  std::vector<int> gone{};
  /// All its waits, the time since it joined, and the ranks that it has waited for most.
  Clock::duration waited{};
  Clock::duration span{};
  std::vector<Total> totals{};

  [[gnu::cold]] void serialize(Archive& archive) {
    archive(rank, waits, is_blocked, latest_call, latest_communicator, awaited, awaited_for,
            failure, excluded_in_shrink, gone, waited, span, totals);
  }
};

}  // namespace ccl::inline v1::detail
