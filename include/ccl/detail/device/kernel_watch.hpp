#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>

#include "../membership/membership.hpp"
#include "resources.hpp"

namespace ccl::inline v1::detail {

/// Carries news between a rank's kernels and its control plane, through the status block.
class KernelWatch {
 public:
  KernelWatch(Membership& membership, DeviceResources& resources)
      : control_{membership.control},
        diagnosis_{membership.diagnosis},
        peer_infos_{membership.peer_infos},
        status_block_{resources.status_block()},
        process_barrier_{resources.process_barrier} {
    control_.set_inspector([this] { inspect(); });
  }
  KernelWatch(const KernelWatch&) = delete;
  KernelWatch& operator=(const KernelWatch&) = delete;

  /// Replays of a graph that outlives the communicator then return at once.
  ~KernelWatch() {
    control_.set_inspector({});
    stop_kernels();
  }

  // Relaxed: as in `stop_kernels`.
  void release_streams() {
    std::atomic_ref{status_block_.hold}.store(0, std::memory_order_relaxed);
  }

  /// If a kernel has reported a fault, the communicator has failed when this returns. Any thread
  /// but the control thread.
  void collect_faults() {
    if (control_.health().failed() || !forward_fault()) return;
    while (!control_.health().failed()) std::this_thread::sleep_for(std::chrono::microseconds{200});
  }

 private:
  struct Stall {
    std::uint64_t version = 0;
    std::optional<Wait> wait;
  };

  /// A notice that is not renewed for this long is over. Processes may take turns on the GPU.
  static constexpr std::chrono::milliseconds notice_life{250};

  // Relaxed: each word says all that a kernel needs to know.
  void stop_kernels() {
    std::atomic_ref{status_block_.stop}.store(1, std::memory_order_relaxed);
    if (process_barrier_) process_barrier_->unlock();
  }

  /// A failed kernel waits until its peers have left its buffers, which a dead one never says.
  void tell_of_deaths() {
    std::uint64_t dead = 0;
    for (int peer = 0; peer < control_.size(); ++peer) {
      if (control_.mailbox_of(peer) != nullptr) continue;
      if (control_.is_gone(peer)) {
        dead |= std::uint64_t{1} << peer;
      } else if (item(peer_infos_, peer).peer.host ==
                 item(peer_infos_, control_.rank()).peer.host) {
        diagnosis_.probe(peer);
      }
    }
    std::atomic_ref{status_block_.dead}.store(dead, std::memory_order_relaxed);
  }

  void inspect() {
    if (!control_.health().failed()) forward_fault();
    if (control_.health().failed()) {
      tell_of_deaths();
      return stop_kernels();
    }
    if (const auto left = control_.health().departures().device) {
      const std::uint64_t word = static_cast<std::uint64_t>(left->rank + 1) << 32 | left->last_call;
      std::atomic_ref{status_block_.departure}.store(word, std::memory_order_relaxed);
    }
    for (std::size_t kind = 0; kind < stalls_.size(); ++kind) follow(kind);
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
      diagnosis_.mismatch_report(own, fault.peer, fault.other);
    } else if (kind == FaultKind::peer_failed) {
      control_.suspect({Errc::peer_lost,
                        text("the kernel of rank {} gave up, while rank {} was in {}", fault.peer,
                             control_.rank(), own.to_string()),
                        fault.peer});
    } else {
      control_.fail(departure_error(control_.rank(), own, fault.peer));
    }
    return true;
  }

  [[nodiscard, gnu::cold]] CallRecord call_record(const Signature& call, bool numbered,
                                                  int peer) const {
    const Journals& journals = diagnosis_.journals();
    CallRecord receiving = journals.located({Activity::device, call, numbered, peer, false});
    if (!receiving.is_transfer() || !receiving.place.empty()) return receiving;
    return journals.located({Activity::device, call, numbered, peer, true});
  }

  /// Empty unless it has been renewed since `version`. Acquire: pairs with the kernel's fences.
  static std::optional<StallReport> read(StallReport& shared, std::uint64_t version) {
    const auto load = [](std::uint64_t& word) {
      return std::atomic_ref{word}.load(std::memory_order_acquire);
    };
    StallReport notice{load(shared.version)};
    if (notice.version == version || notice.version % 2 != 0) return {};
    for (int i = 0; i < 3; ++i) notice.signature[i] = load(shared.signature[i]);
    notice.waited_ns = load(shared.waited_ns);
    notice.peer = load(shared.peer);
    return load(shared.version) == notice.version ? std::optional{notice} : std::nullopt;
  }

  void follow(std::size_t kind) {
    const auto line =
        static_cast<WaitLine>(static_cast<std::size_t>(WaitLine::device_collective) + kind);
    Stall& stall = stalls_[kind];
    if (stall.wait && Clock::now() - stall.wait->confirmed > notice_life) {
      stall.wait.reset();
      diagnosis_.report(line, {});
    }
    std::optional<StallReport> notice = read(status_block_.notices[kind], stall.version);
    if (notice) {
      stall.version = notice->version;
    } else if (process_barrier_ && line == WaitLine::device_collective) {
      notice = process_barrier_->notice([this](int peer) { return control_.is_gone(peer); });
    }
    if (!notice) return;
    check_peer(*notice, line == WaitLine::device_collective);
    // The first block's wait says the same, and more.
    if (line == WaitLine::device_channel && stalls_[0].wait) return;
    if (renew(stall, *notice, line == WaitLine::device_collective))
      diagnosis_.report(line, stall.wait);
  }

  /// By the third notice, a thread has surely looked again after all that a peer sent before it
  /// left.
  void check_peer(const StallReport& notice, bool numbered) {
    const auto peer = static_cast<int>(notice.peer);
    if (!control_.is_gone(peer) || ++notices_since_leaving_[notice.peer] < 3) return;
    const CallRecord call = call_record(std::bit_cast<Signature>(notice.signature), numbered, peer);
    control_.suspect(departure_error(control_.rank(), call, peer));
  }

  /// Of the threads that wait, the one that began first is followed.
  [[gnu::cold]] bool renew(Stall& stall, const StallReport& notice, bool numbered) {
    const std::chrono::nanoseconds waited{notice.waited_ns};
    if (waited < Diagnosis::stall_threshold) return false;
    const auto call = std::bit_cast<Signature>(notice.signature);
    const auto peer = static_cast<int>(notice.peer);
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

  ControlPlane& control_;
  Diagnosis& diagnosis_;
  const std::vector<PeerInfo>& peer_infos_;
  StatusBlock& status_block_;
  std::optional<ProcessBarrier>& process_barrier_;
  std::atomic<bool> forwarded_{false};
  /// The control thread's own.
  std::array<Stall, notice_kinds> stalls_{};
  std::array<int, max_device_ranks> notices_since_leaving_{};
};

}  // namespace ccl::inline v1::detail
