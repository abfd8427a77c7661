#pragma once

#include <poll.h>

#include "meeting.hpp"

namespace info {

/// Returns the value that the fraction `part` of the values lie below. There must be at least one.
inline double quantile(std::vector<double> values, double part) {
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(part * static_cast<double>(values.size() - 1))];
}

/// Repeated timings of one thing, in seconds.
struct Timings {
  /// The shortest of them, or 0 if there is none.
  double best = 0;
  /// Each of them, less the time for which either end waited for a CPU. On a busy host this tells a
  /// slow link from a slow rank.
  std::vector<double> unloaded{};

  void serialize(Archive& archive) {
    auto count = static_cast<std::uint8_t>(unloaded.size());
    archive(count);
    unloaded.resize(count);
    serialize_time(archive, best);
    for (double& time : unloaded) serialize_time(archive, time);
  }

  /// An Archive takes only integers.
  static void serialize_time(Archive& archive, double& time) {
    auto bits = std::bit_cast<std::uint64_t>(time);
    archive(bits);
    if (archive.is_reading()) time = std::bit_cast<double>(bits);
  }

  [[nodiscard]] double median_unloaded() const { return quantile(unloaded, 0.5); }

  void add(const Timings& more) {
    if (more.best != 0) best = best == 0 ? more.best : std::min(best, more.best);
    unloaded.insert(unloaded.end(), more.unloaded.begin(), more.unloaded.end());
  }
};

/// Times a link. One end leads and the other serves, and then they change roles. It drives the link
/// itself, since a call's wait yields the CPU, which on a busy host would be all that is measured.
class LinkMeter {
 public:
  static constexpr std::size_t payload_bytes = 256 << 10;

  /// Waits until a short message has gone each way. Any wait for longer than `limit` throws.
  LinkMeter(Core& core, ccl::LinkSpec spec, std::chrono::milliseconds limit)
      : core_{core}, limit_{limit}, payload_(payload_bytes) {
    spec.largest_payload = payload_bytes;
    link_ = or_throw(core.connect(spec));
    flush();
    send(Kind::data);
    receive();
    flush();
  }

  [[nodiscard]] const ccl::Link& link() const { return *link_; }

  /// Returns the time of a short message, one way.
  Timings time_message() {
    constexpr int most = 16;
    Timings timings;
    int count = 0;
    mark();
    for (const auto end = Clock::now() + 50ms; count < most && (count == 0 || Clock::now() < end);
         ++count) {
      const auto start = Clock::now();
      send(Kind::ping);
      receive();
      timings.add({seconds(Clock::now() - start) / 2});
    }
    timings.unloaded.push_back(mark().unloaded / 2 / (count + 1));
    round_trip_ = 2 * timings.best;
    return timings;
  }

  /// Returns the time that each byte of a long transfer takes. Call `time_message` first.
  Timings time_byte(int trials) {
    const auto end = Clock::now() + 300ms;
    // The transfer grows until it outlasts a round trip, TCP's slow start and a shaper's burst.
    std::size_t bytes = 32 << 10;
    Interval trial = transfer(bytes);
    while (trial.unloaded < std::max(0.004, 8 * round_trip_) && bytes < (256U << 20) &&
           Clock::now() < end)
      trial = transfer(bytes *= 2);
    Timings timings;
    do {
      trial = transfer(bytes);
      const auto size = static_cast<double>(bytes);
      timings.add({trial.elapsed / size, {trial.unloaded / size}});
    } while (--trials > 0 && Clock::now() < end);
    return timings;
  }

  /// Ends the peer's `serve`.
  void finish() {
    send(Kind::end);
    flush();
  }

  void serve() {
    for (;;) {
      const auto kind = static_cast<Kind>(receive().tag[0]);
      if (kind == Kind::end) return;
      if (kind != Kind::data) send(kind, 0, kind == Kind::mark ? cpu_wait() : 0);
    }
  }

 private:
  /// The serving end answers a ping, and answers a mark with its `cpu_wait`.
  enum class Kind : std::uint8_t { data, ping, mark, end };

  struct Interval {
    double elapsed;
    double unloaded;
  };

  static double seconds(Clock::duration time) {
    return std::chrono::duration<double>{time}.count();
  }

  /// Returns the nanoseconds for which this thread has been ready to run without running.
  static std::uint64_t cpu_wait() {
    const std::string line = read_or_empty("/proc/thread-self/schedstat", 256);
    std::string_view fields = line;
    take_until(fields, ' ');
    return static_cast<std::uint64_t>(parse_digits(take_until(fields, ' ')).value_or(0));
  }

  static double cpu_time() {
    timespec time{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return seconds(std::chrono::seconds{time.tv_sec} + std::chrono::nanoseconds{time.tv_nsec});
  }

  /// Waits until the peer has all that was sent, and returns the interval since the last mark.
  Interval mark() {
    send(Kind::mark);
    const std::uint64_t peer_wait = receive().tag[1];
    const std::uint64_t wait = peer_wait + cpu_wait();
    const auto now = Clock::now();
    const double elapsed = seconds(now - std::exchange(marked_at_, now));
    const double waited = static_cast<double>(wait - std::exchange(marked_wait_, wait)) / 1e9;
    // Both ends may have waited at the same time, but this one's own work is never a wait.
    const double worked = cpu_time();
    return {elapsed, std::max(elapsed - waited, worked - std::exchange(marked_work_, worked))};
  }

  Interval transfer(std::size_t bytes) {
    for (std::size_t sent = 0; sent < bytes; sent += payload_bytes)
      send(Kind::data, std::min(bytes, payload_bytes));
    return mark();
  }

  void send(Kind kind, std::size_t bytes = 0, std::uint64_t value = 0) {
    await(ccl::Need::room, [&] { return link_->reserve(bytes) != nullptr; });
    link_->lend({{static_cast<std::uint64_t>(kind), value}, bytes}, payload_.data());
  }

  void flush() {
    await(ccl::Need::flush, [&] { return link_->flush(); });
  }

  ccl::Envelope receive() {
    ccl::Message message;
    await(ccl::Need::message, [&] { return static_cast<bool>(message = link_->poll()); });
    const ccl::Envelope envelope = *message.envelope;
    link_->release();
    return envelope;
  }

  /// Spins for as long as a fast network takes, and then sleeps.
  void await(ccl::Need need, const Function<bool()>& ready) {
    if (ready()) return;
    RunningClock clock;
    for (const auto start = clock.now();;) {
      const bool flushed = link_->flush();
      if (ready()) return;
      const auto waited = clock.now() - start;
      if (waited < 100us) continue;
      if (const ccl::MaybeError failure = core_.failure()) throw ccl::Error{*failure};
      if (waited > limit_)
        throw ccl::Error{ccl::Errc::timeout, text("nothing arrived for {}", duration_text(limit_))};
      const ccl::Wakeup wakeup = link_->arm(flushed ? need : ccl::Need::flush);
      pollfd event{wakeup.descriptor, wakeup.events, 0};
      // A connected link without a descriptor, such as a plugin's, has to be polled.
      const int sleep_ms = wakeup.descriptor >= 0 ? 10 : (waited < 10ms ? 0 : 1);
      if (link_->flush() == flushed && !ready()) ::poll(&event, 1, sleep_ms);
      link_->disarm();
    }
  }

  Core& core_;
  std::chrono::milliseconds limit_;
  ccl::Bytes payload_;
  std::unique_ptr<ccl::Link> link_;
  Clock::time_point marked_at_;
  std::uint64_t marked_wait_ = 0;
  double marked_work_ = 0;
  double round_trip_ = 0;
};

}  // namespace info
