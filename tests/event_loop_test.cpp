#include <sys/eventfd.h>

#include <ccl/detail/os/event_loop.hpp>
#include <ccl/detail/os/thread.hpp>
#include <chrono>
#include <csignal>
#include <ctime>
#include <string>

#include "support/catch.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;
using namespace std::literals;

Descriptor readable() { return Descriptor{::eventfd(1, EFD_CLOEXEC)}; }

void run_for(EventLoop& loop, std::chrono::milliseconds duration) {
  const Timer end = loop.after(duration, [&] { loop.stop(); });
  loop.run();
}

}  // namespace

TEST_CASE("tasks posted before stop all run, in order", "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  int done = 0;
  {
    const Thread thread = value_of(Thread::start("loop", [&] { loop->run(); }));
    for (int i = 0; i < 1000; ++i) loop->post([&done, i] { done += done == i ? 1 : 0; });
    loop->stop();
  }
  CHECK(done == 1000);
}

TEST_CASE("a prompted task runs once for any number of prompts", "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  int runs = 0;
  const Function<void()> task{[&] { ++runs; }};
  for (int round = 1; round <= 2; ++round) {
    loop->post_preallocated(task);
    loop->post_preallocated(task);
    run_for(*loop, 1ms);
    CHECK(runs == round);
  }
}

TEST_CASE("timers fire once, in order, unless cancelled", "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  std::string order;
  Timer first;
  Timer cancelled;
  first = loop->after(0ms, [&] {
    first = {};
    cancelled = {};
    order += 'a';
  });
  cancelled = loop->after(0ms, [&] { order += 'x'; });
  const Timer never = loop->after(std::chrono::milliseconds::max(), [&] { order += 'y'; });
  const Timer second = loop->after(5ms, [&] { order += 'b'; });
  const Clock::time_point start = Clock::now();
  run_for(*loop, 20ms);
  CHECK(order == "ab");
  CHECK(Clock::now() - start >= 20ms);
}

TEST_CASE("a repeating timer goes on until it cancels itself", "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  int turns = 0;
  Timer timer;
  timer = loop->every(1ms, [&] {
    if (++turns < 5) return;
    timer = {};
    loop->stop();
  });
  loop->run();
  run_for(*loop, 20ms);
  CHECK(turns == 5);
}

TEST_CASE("a watch cancelled by another's callback gets no stale event", "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  const Descriptor one = readable();
  const Descriptor two = readable();
  Watch first;
  Watch second;
  int calls = 0;
  const auto cancel_both = [&](std::uint32_t) {
    first = {};
    second = {};
    ++calls;
  };
  first = loop->watch(one.get(), EPOLLIN, cancel_both);
  second = loop->watch(two.get(), EPOLLIN, cancel_both);
  run_for(*loop, 5ms);
  CHECK(calls == 1);
}

TEST_CASE("a new watch of a descriptor replaces the old", "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  const Descriptor source = readable();
  std::uint32_t seen = 0;
  Watch watch = loop->watch(source.get(), EPOLLIN, [&](std::uint32_t events) { seen |= events; });
  watch = loop->watch(source.get(), EPOLLOUT, [&](std::uint32_t events) { seen |= events; });
  run_for(*loop, 1ms);
  CHECK(seen == EPOLLOUT);
}

TEST_CASE("a shared loop runs its callbacks only between its beginning and its end",
          "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  const auto guest = loop->share();
  std::string calls;
  guest->post([&] { calls += 'a'; });
  run_for(*loop, 1ms);
  CHECK(calls.empty());

  const Descriptor source = readable();
  const Function<void()> kept = [&] { calls += 'x'; };
  guest->begin();
  const Watch watch = guest->watch(source.get(), EPOLLIN, [&](std::uint32_t) { calls += 'x'; });
  const Timer timer = guest->after(0ms, kept);
  guest->post([&] {
    guest->post(kept);
    guest->end();
    guest->post(kept);
  });
  guest->post_preallocated(kept);
  loop->post([&] { calls += 'b'; });
  run_for(*loop, 5ms);
  CHECK(calls == "ab");
}

TEST_CASE("a task that is run at once keeps its order, and its timer wakes the loop",
          "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  const Thread thread = value_of(Thread::start("loop", [&] { loop->run(); }));
  std::string calls;
  Timer timer;
  Latch fired;
  loop->post([&] { calls += 'a'; });
  loop->run_now([&] {
    calls += 'b';
    loop->post([&] { calls += 'c'; });
  });
  CHECK(calls == "abc");
  loop->run_now([&] { timer = loop->after(1ms, [&] { fired.open(); }); });
  fired.wait();
  loop->run_now([&] { timer = {}; });
  loop->stop();
}

TEST_CASE("a lazy doorbell remembers a ring for which it had no descriptor", "[event_loop]") {
  LazyDoorbell doorbell;
  const auto is_ringing = [&] {
    pollfd bell = doorbell.as_pollfd();
    return ::poll(&bell, 1, 0) == 1;
  };
  doorbell.ring();
  doorbell.open();
  CHECK(is_ringing());
  doorbell.clear();
  CHECK_FALSE(is_ringing());
  doorbell.ring();
  CHECK(is_ringing());
  doorbell.close();
  CHECK(doorbell.as_pollfd().fd < 0);
}

TEST_CASE("an idle loop sleeps", "[event_loop]") {
  const auto loop = value_of(EventLoop::create());
  loop->post([] {});
  const std::clock_t before = std::clock();
  run_for(*loop, 200ms);
  CHECK(std::clock() - before < CLOCKS_PER_SEC / 50);
}

TEST_CASE("a thread blocks signals and leaves its starter's mask alone", "[thread]") {
  const auto blocks_interrupts = [] {
    sigset_t mask;
    ::pthread_sigmask(SIG_SETMASK, nullptr, &mask);
    return ::sigismember(&mask, SIGINT) == 1;
  };
  const bool before = blocks_interrupts();
  bool inside = false;
  Thread thread = value_of(
      Thread::start("a name of over 15 characters", [&] { inside = blocks_interrupts(); }));
  thread = {};
  CHECK(inside);
  CHECK(blocks_interrupts() == before);
}
