#pragma once

#include <thread>

#include "resources.hpp"

namespace ccl::inline v1::detail {

/// Passes failures and stall reports between a rank's kernels and its control plane, through the
/// status block. All accesses to single words of it are relaxed, since they guard no other data.
class KernelWatch {
 public:
  KernelWatch(Membership& membership, DeviceResources& resources)
      : membership_{membership},
        status_block_{resources.status_block()},
        process_barrier_{resources.process_barrier} {
    control_.set_poll_hook([this] { inspect(); });
  }
  KernelWatch(const KernelWatch&) = delete;
  KernelWatch& operator=(const KernelWatch&) = delete;

  /// Stops the kernels, so that replays of a graph that outlives the communicator return at once.
  ~KernelWatch() {
    control_.set_poll_hook({});
    stop_kernels();
  }

  void release_streams() {
    std::atomic_ref{status_block_.hold}.store(0, std::memory_order_relaxed);
  }

  /// Returns the number by which the user's kernels refer to a window that was made at `where`.
  std::uint32_t add_window(const std::source_location& where) {
    const std::lock_guard lock{windows_mutex_};
    windows_.push_back(where);
    return static_cast<std::uint32_t>(windows_.size() - 1);
  }

  /// If a kernel has reported a fault, the communicator has failed when this returns. The control
  /// thread must not call it.
  void collect_faults() {
    if (control_.health().failed() || !forward_fault()) return;
    while (!control_.health().failed()) std::this_thread::sleep_for(std::chrono::microseconds{200});
  }

 private:
  struct Stall {
    std::uint64_t version = 0;
    std::optional<Wait> wait;
  };

  /// A stall is over if its report is not renewed for this long. The time allows for processes that
  /// take turns on the GPU.
  static constexpr std::chrono::milliseconds report_lifetime{250};

  void stop_kernels() {
    std::atomic_ref{status_block_.stop}.store(1, std::memory_order_relaxed);
    if (process_barrier_) process_barrier_->abort();
  }

  /// A failed kernel waits until its peers have left its buffers, which a dead peer never confirms.
  /// Only zero copy lets them in.
  void publish_dead_ranks() {
    if (control_.size() > max_cached_ranks) return;
    std::uint64_t dead = 0;
    for (int peer = 0; peer < control_.size(); ++peer) {
      if (control_.mailbox_of(peer) != nullptr) continue;
      if (control_.is_gone(peer)) {
        dead |= std::uint64_t{1} << peer;
      } else if (membership_.peer_info(peer).peer.host ==
                 membership_.peer_info(control_.rank()).peer.host) {
        diagnosis_.probe(peer);
      }
    }
    std::atomic_ref{status_block_.dead}.store(dead, std::memory_order_relaxed);
  }

  void inspect() {
    if (!control_.health().failed()) forward_fault();
    if constexpr (has_status) update_monitor();
    if (control_.health().failed()) {
      publish_dead_ranks();
      return stop_kernels();
    }
    if (const auto left = control_.health().departures().device) {
      const std::uint64_t word = static_cast<std::uint64_t>(left->rank + 1) << 32 | left->last_call;
      std::atomic_ref{status_block_.departure}.store(word, std::memory_order_relaxed);
    }
    for (std::size_t kind = 0; kind < stalls_.size(); ++kind) track_stall(kind);
  }

  /// The time since the last look goes to the peer that a kernel has waited for last.
  void update_monitor() {
    const auto total = static_cast<std::int64_t>(
        std::atomic_ref{status_block_.waited_ns}.load(std::memory_order_relaxed));
    if (total > waited_ns_) {
      const auto peer =
          static_cast<int>(std::atomic_ref{status_block_.awaited}.load(std::memory_order_relaxed));
      if (control_.is_rank(peer))
        membership_.monitor.add_kernel_wait(peer, std::chrono::nanoseconds{total - waited_ns_});
      waited_ns_ = total;
    }
    const Timeline* const timeline = membership_.monitor.timeline();
    if (timeline != nullptr && control_.health().failed() && !std::exchange(has_traced_, true))
      timeline->kernels_failed(*control_.health().recorded());
  }

  /// No kernel runs while a stream waits at the process barrier, so the host counts that wait.
  void count_barrier_wait(const StallReport& report) {
    const Clock::time_point now = Clock::now();
    membership_.monitor.add_kernel_wait(
        static_cast<int>(report.peer),
        std::min<std::chrono::nanoseconds>(std::chrono::nanoseconds{report.waited_ns},
                                           now - std::exchange(barrier_counted_until_, now)));
  }

  bool forward_fault() {
    Fault& fault = status_block_.fault;
    // Acquire: the kernel wrote the rest of the report, and then a fence, before this.
    const FaultKind kind = std::atomic_ref{fault.kind}.load(std::memory_order_acquire);
    if (kind == FaultKind::none) return false;
    // Relaxed: it only keeps the fault from being passed on twice.
    if (forwarded_.exchange(true, std::memory_order_relaxed)) return true;
    const CallRecord own =
        call_record(fault.own, fault.own.collective != Collective::transfer, fault.peer);
    if (kind == FaultKind::mismatch) {
      diagnosis_.report_mismatch(own, fault.peer, fault.other);
    } else if (kind == FaultKind::peer_failed) {
      control_.suspect({Errc::peer_lost,
                        text("the kernel of rank {} gave up, while rank {} was in {}", fault.peer,
                             control_.rank(), own.to_string()),
                        fault.peer});
    } else if (kind == FaultKind::input_too_small) {
      control_.fail(rank_error(Errc::mismatch, fault.peer,
                               "rank {} is in {}, but a count is negative or they add up to more "
                               "than the {} elements of its input",
                               fault.peer, own.to_string(), fault.capacity));
    } else if (kind == FaultKind::output_too_small) {
      control_.fail(
          rank_error(Errc::mismatch, fault.peer,
                     "rank {} is in {}, and is sent {} elements, but its output holds only {}",
                     fault.peer, own.to_string(), fault.count, fault.capacity));
    } else if (kind == FaultKind::departure) {
      control_.fail(departure_error(control_.rank(), own, fault.peer));
    } else {
      control_.fail(rank_error(Errc::aborted, control_.rank(), "a kernel of rank {} {}, at {}",
                               control_.rank(), describe_misuse(kind, fault.peer), own.place));
    }
    return true;
  }

  [[nodiscard, gnu::cold]] std::string describe_misuse(FaultKind kind, int peer) const {
    if (kind == FaultKind::bad_grid) return text("has more than {} blocks", max_window_blocks);
    if (kind == FaultKind::bad_range)
      return text("put elements past the end of rank {}'s buffer", peer);
    return text("named rank {}, but ranks go from 0 to {}", peer, control_.size() - 1);
  }

  [[nodiscard, gnu::cold]] CallRecord call_record(const Signature& call, bool numbered,
                                                  int peer) const {
    if (call.collective == Collective::transfer && call.is_probe()) {
      const std::lock_guard lock{windows_mutex_};
      const std::source_location& where = windows_[call.count];
      return {Activity::device,
              call,
              false,
              peer,
              false,
              text("the window of {}", call_site_text(where.file_name(), where.line()))};
    }
    const Journals& journals = diagnosis_.journals();
    CallRecord receiving = journals.located({Activity::device, call, numbered, peer, false});
    if (!receiving.is_transfer() || !receiving.place.empty()) return receiving;
    return journals.located({Activity::device, call, numbered, peer, true});
  }

  /// Returns the report if it is complete and newer than `version`. Acquire: pairs with the
  /// kernel's fences.
  static std::optional<StallReport> read(StallReport& shared, std::uint64_t version) {
    const auto load = [](std::uint64_t& word) {
      return std::atomic_ref{word}.load(std::memory_order_acquire);
    };
    StallReport report{load(shared.version)};
    if (report.version == version || report.version % 2 != 0) return {};
    for (int i = 0; i < 3; ++i) report.signature[i] = load(shared.signature[i]);
    report.waited_ns = load(shared.waited_ns);
    report.peer = load(shared.peer);
    return load(shared.version) == report.version ? std::optional{report} : std::nullopt;
  }

  void track_stall(std::size_t kind) {
    const auto wait_kind =
        static_cast<WaitKind>(static_cast<std::size_t>(WaitKind::device_collective) + kind);
    Stall& stall = stalls_[kind];
    if (stall.wait && Clock::now() - stall.wait->confirmed > report_lifetime) {
      stall.wait.reset();
      diagnosis_.report(wait_kind, {});
    }
    std::optional<StallReport> report = read(status_block_.stall_reports[kind], stall.version);
    if (report) {
      stall.version = report->version;
    } else if (process_barrier_ && wait_kind == WaitKind::device_collective) {
      report = process_barrier_->stall_report([this](int peer) { return control_.is_gone(peer); });
      if (has_status && report) count_barrier_wait(*report);
    }
    if (!report) return;
    check_peer(*report, wait_kind == WaitKind::device_collective);
    // The first block reports the same wait, and knows the call's number too.
    if (wait_kind == WaitKind::device_channel && stalls_[0].wait) return;
    if (update(stall, *report, wait_kind == WaitKind::device_collective))
      diagnosis_.report(wait_kind, stall.wait);
  }

  /// Suspects an awaited peer that has left. By the third report, the waiting thread has surely
  /// polled again since the peer's last message arrived.
  void check_peer(const StallReport& report, bool numbered) {
    const auto peer = static_cast<int>(report.peer);
    if (!control_.is_gone(peer) || ++reports_since_leaving_[report.peer] < 3) return;
    const CallRecord call = call_record(std::bit_cast<Signature>(report.signature), numbered, peer);
    control_.suspect(departure_error(control_.rank(), call, peer));
  }

  /// Tracks the wait that began first among all threads. Returns whether `stall` has changed.
  [[gnu::cold]] bool update(Stall& stall, const StallReport& report, bool numbered) {
    const std::chrono::nanoseconds waited{report.waited_ns};
    if (waited < Diagnosis::stall_threshold) return false;
    const auto call = std::bit_cast<Signature>(report.signature);
    const auto peer = static_cast<int>(report.peer);
    const Clock::time_point now = Clock::now();
    std::optional<Wait>& wait = stall.wait;
    const bool moved_on = !wait || (numbered && wait->in.call.sequence != call.sequence);
    if (!moved_on && now - waited > wait->since + Diagnosis::stall_threshold) return false;
    if (moved_on || wait->awaited != peer || !is_same_call(wait->in.call, call)) {
      wait = Wait{call_record(call, numbered, peer), peer};
    }
    wait->since = now - waited;
    wait->confirmed = now;
    return true;
  }

  Membership& membership_;
  ControlPlane& control_ = membership_.control;
  Diagnosis& diagnosis_ = membership_.diagnosis;
  StatusBlock& status_block_;
  std::optional<ProcessBarrier>& process_barrier_;
  std::atomic<bool> forwarded_{false};
  mutable std::mutex windows_mutex_;
  std::vector<std::source_location> windows_;
  /// Only the control thread uses these.
  std::array<Stall, stall_kinds> stalls_{};
  std::int64_t waited_ns_ = 0;
  Clock::time_point barrier_counted_until_;
  bool has_traced_ = false;
  std::vector<int> reports_since_leaving_ =
      std::vector<int>(static_cast<std::size_t>(control_.size()));
};

}  // namespace ccl::inline v1::detail
