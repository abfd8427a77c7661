#pragma once

#include "../control/control_plane.hpp"
#include "../fault/call_record.hpp"
#include "trace_file.hpp"

namespace ccl::inline v1::detail {

/// Describes one communicator's calls and waits in the rank's trace. Ranks go by their job ranks
/// here, like the files. Any thread may use it.
class Timeline {
 public:
  [[gnu::cold]] Timeline(TraceFile& own_file, const ControlPlane& control)
      : file{own_file},
        control_{control},
        collectives_{track("collectives")},
        transfers_{track("transfers")},
        waits_{track("waits")},
        launches_{track("launches")},
        kernel_waits_{track("kernel waits")} {}

  TraceFile& file;

  /// Ties the trace's clock to the time of day.
  [[gnu::cold]] void joined() const {
    const auto now = std::chrono::duration_cast<std::chrono::microseconds>(
        std::chrono::system_clock::now().time_since_epoch());
    file.add(collectives_, "joined", json_field("unix_time_us", now.count()));
  }

  /// Returns the slice for `end_call`. A transfer has no algorithm.
  [[nodiscard, gnu::cold]] int begin_call(const Call& call, const std::string& algorithm) const {
    std::string args = args_of(call, algorithm);
    if (!call.is_transfer()) args += json_field("number", call.signature.sequence);
    if (call.is_transfer()) args += json_field("tag", call.signature.tag());
    return file.begin(call.is_transfer() ? transfers_ : collectives_, name_of_call(call), args);
  }

  [[gnu::cold]] void end_call(int slice, const MaybeError& error) const {
    file.end(slice, error ? json_field("error", error->what()) : std::string{});
  }

  /// A negative peer stands for any source.
  [[nodiscard, gnu::cold]] int begin_wait(int peer) const {
    return file.begin(waits_, name_of_wait(peer), peer_field(peer));
  }

  /// Only the device knows when the kernel runs.
  [[gnu::cold]] void launched(const Call& call, const std::string& algorithm, const char* protocol,
                              int blocks) const {
    file.add(
        launches_, name_of_call(call),
        args_of(call, algorithm) + json_field("protocol", protocol) + json_field("blocks", blocks));
  }

  [[gnu::cold]] void kernel_waited(int peer, std::chrono::nanoseconds length) const {
    file.add(kernel_waits_, name_of_wait(peer), peer_field(peer), length);
  }

  [[gnu::cold]] void kernels_failed(const Error& error) const {
    file.add(launches_, "failed", json_field("error", error.what()));
  }

 private:
  [[nodiscard]] TraceFile::Track& track(const char* kind) const {
    const std::string& name = control_.attribution().name();
    return file.track(text("{}, as rank {} of {}{}", kind, control_.rank(), control_.size(),
                           name == Origin::first_name ? "" : " in " + name));
  }

  static const char* name_of_call(const Call& call) {
    if (!call.is_transfer()) return name_of(call.signature.collective);
    if (call.sends) return "send";
    return call.signature.is_probe() ? "probe" : "recv";
  }

  [[nodiscard]] std::string name_of_wait(int peer) const {
    if (peer < 0) return "wait for any rank";
    return text("wait for rank {}", control_.attribution().job_rank(peer));
  }

  [[nodiscard]] std::string peer_field(int peer) const {
    if (peer < 0) return {};
    // A grow and another job number the ranks anew, while the files keep their names.
    const Attribution& names = control_.attribution();
    return json_field("peer", names.job_rank(peer)) + json_field("peer_pid", names.peer(peer).pid);
  }

  [[nodiscard]] std::string args_of(const Call& call, const std::string& algorithm) const {
    const auto bytes = static_cast<std::int64_t>(max(call.read.bytes, call.written.bytes));
    std::string args = json_field("call", describe(call.signature)) + json_field("bytes", bytes);
    args += call.is_transfer() ? peer_field(call.peer) : json_field("algorithm", algorithm);
    if (call.where.line() == 0) return args;
    return args + json_field("place", call_site_text(call.where.file_name(), call.where.line()));
  }

  const ControlPlane& control_;
  TraceFile::Track& collectives_;
  TraceFile::Track& transfers_;
  TraceFile::Track& waits_;
  TraceFile::Track& launches_;
  TraceFile::Track& kernel_waits_;
};

}  // namespace ccl::inline v1::detail
