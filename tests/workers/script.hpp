#pragma once

#include <algorithm>
#include <ccl/ccl.hpp>
#include <chrono>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "../support/internals.hpp"
#include "checked_calls.hpp"
#include "idle_proxy.hpp"
#include "odd_file.hpp"
#include "process_steps.hpp"
#include "speech.hpp"
#include "tagged_calls.hpp"

namespace ccl::testing {

using Words = std::vector<std::string>;

inline Words split(const std::string& words, char separator) {
  Words parts;
  std::istringstream in{words};
  for (std::string part; std::getline(in, part, separator);) parts.push_back(part);
  return parts;
}

/// Takes a rank through its steps. After an error it goes on from the next step `rescue`, if any.
/// After `grid`, a step that starts with `row.` or `column.` is taken on that communicator, and
/// after `second` one that starts with `second.`.
template <class Transport>
class Script {
  using Comm = ccl::Communicator<Transport>;

 public:
  explicit Script(Comm& comm) : Script{comm, comm.rank()} {}
  Script(Comm& comm, int rank) : comm_{comm}, rank_{rank} {}

  void run(const Words& steps) {
    for (auto step = steps.begin(); step != steps.end(); ++step) {
      try {
        if (!take(*step)) break;
      } catch (const Error& error) {
        step = std::find(step, steps.end(), "rescue");
        if (step == steps.end()) throw;
        say_error(rank_, error);
      }
    }
    say(rank_, "done");
  }

 private:
  static constexpr std::size_t transfer_count = 100'003;

  /// False if the rank is to return.
  bool take(const std::string& step) {
    const Words addressed = split(step, '@');
    if (addressed.size() > 1 && std::stoi(addressed[1]) != rank_) return true;
    if (const Words path = split(addressed[0], '.'); path.size() > 1)
      return Script{related_comms_.at(path[0]), rank_}.take(path[1]);
    const Words parts = split(addressed[0], ':');
    if (parts[0] == "return") return false;
    const int number = parts.size() > 1 ? std::stoi(parts[1]) : 0;
    expect(parts[0] == "rescue" || call(parts[0], number) || call_unchecked(parts[0], number) ||
               act(parts[0], number) || act_on_related_comms(parts[0], number) ||
               act_as_process(parts[0]) || call_with_tag(untyped(comm_), parts[0], number),
           "step " + step);
    return true;
  }

  /// The steps that are calls to other ranks.
  bool call(const std::string& name, int number) {
    const auto count = static_cast<std::size_t>(number);
    if (name == "sum") {
      check_sum(comm_, count);
    } else if (name == "sum_for_ever") {
      while (true) check_sum(comm_, count);
    } else if (name == "sums") {
      for (int call = 0; call < number; ++call) check_sum(comm_, 1);
    } else if (name == "steps_of") {
      // A training loop whose computation takes this many microseconds.
      for (int step = 0; step < 20; ++step) {
        std::this_thread::sleep_for(std::chrono::microseconds{number});
        check_sum(comm_, 1001);
      }
    } else if (name == "barrier_in_odd_file") {
      barrier_in_odd_file(untyped(comm_));
    } else if (name == "all_to_all") {
      check_all_to_all(comm_, count);
    } else if (name == "others") {
      check_equal_parts(comm_, count);
      check_unequal_parts(comm_, count);
      check_ring_of_sends(comm_, count);
    } else if (name == "split") {
      check_split(comm_);
    } else if (name == "broadcast") {
      Numbers numbers = held_by(comm_.rank(), count);
      comm_.broadcast(numbers, 0);
      expect(numbers == held_by(0, count), "broadcast");
    } else if (name == "send_to") {
      const Numbers numbers = held_by(rank_, transfer_count);
      comm_.send(numbers, number);
    } else if (name == "recv_from") {
      Numbers numbers(transfer_count);
      comm_.recv(numbers, number);
      expect(numbers == held_by(number, transfer_count), "recv");
    } else if (name == "shrink" || name == "shrink_without") {
      say(rank_, "shrinking");
      comm_ = name == "shrink" ? comm_.shrink() : comm_.shrink({number});
      std::vector<int> members(static_cast<std::size_t>(comm_.size()));
      comm_.all_gather(std::span{&rank_, 1}, members);
      std::string list;
      for (const int member : members) list += text(" {}", member);
      say(rank_, text("shrunk to{}.", list));
    } else if (name == "invite") {
      say(rank_, text("id {} made", comm_.invite().to_string()));
    } else if (name == "grow_to") {
      while (comm_.size() < number) {
        wait_until([this] { return comm_.waiting() > 0; }, "newcomers");
        comm_ = comm_.grow();
      }
      say(rank_, text("grown to rank {} of {}", comm_.rank(), comm_.size()));
    } else if (name == "shrink_and_drop") {
      Comm rest = comm_.shrink();
      check_sum(rest, 1);
    } else if (name == "fenced_sum") {
      fenced<std::int64_t>(count, ccl::sum);
    } else if (name == "fenced_max") {
      fenced<std::int64_t>(count, ccl::max);
    } else if (name == "fenced_double_sum") {
      fenced<double>(count, ccl::sum);
    } else if (name == "proxy" || name == "direct_proxy") {
      MockKernel{ccl::testing::core_of(comm_), name != "proxy"}.run(
          static_cast<std::uint32_t>(number));
    } else if (name == "idle_proxy") {
      check_idle_proxy(comm_);
    } else if (name == "registered") {
      check_registered(count);
    } else if (name == "send_unreadable_to") {
      send_unreadable(number);
    } else if (name == "register_nothing") {
      const Registration registration = comm_.register_buffer(std::span<int>{});
    } else if (name == "kernel_waits_for") {
      // What the control thread makes of a kernel's notice.
      ccl::testing::core_of(comm_).membership.diagnosis.report(
          detail::WaitKind::device_collective,
          detail::Wait{
              {detail::Activity::device, {.sequence = 1}, true}, number, detail::Clock::now()});
    } else if (name == "churn") {
      churn(number);
    } else {
      return false;
    }
    return true;
  }

  /// Calls on which ranks are made to disagree. The number is the root, or a count.
  bool call_unchecked(const std::string& name, int number) {
    Numbers own(100);
    Numbers all(own.size() * static_cast<std::size_t>(comm_.size()));
    if (name == "broadcast_from") {
      comm_.broadcast(own, number);
    } else if (name == "reduce_to") {
      comm_.reduce(own, own, sum, number);
    } else if (name == "gather_to") {
      comm_.gather(own, all, number);
    } else if (name == "scatter_from") {
      comm_.scatter(all, own, number);
    } else if (name == "barrier") {
      comm_.barrier();
    } else if (name == "send_numbers") {
      comm_.send(std::span{own}.first(static_cast<std::size_t>(number)), 1);
    } else if (name == "send_in_background") {
      background_ = comm_.send(background_data_, number, async);
    } else if (name == "recv_in_background") {
      background_ = comm_.recv(background_data_, number, async);
    } else if (name == "sum_in_background") {
      background_ = comm_.all_reduce(background_data_, sum, async);
    } else if (name == "cancel") {
      expect(background_.cancel(), "cancel");
    } else if (name == "poll") {
      wait_until([this] { return background_.test(); }, "request");
    } else if (name == "send_doubles") {
      const std::vector<double> doubles(static_cast<std::size_t>(number));
      comm_.send(doubles, 1);
    } else if (name == "recv_numbers") {
      comm_.recv(std::span{own}.first(static_cast<std::size_t>(number)), 0);
    } else {
      return false;
    }
    return true;
  }

  bool act_on_related_comms(const std::string& name, int number) {
    if (name == "grid") {
      related_comms_["row"] = comm_.split(comm_.rank() / number, 0);
      related_comms_["column"] = comm_.split(comm_.rank() % number, 0);
    } else if (name == "grid_for_ever") {
      while (true) {
        for (const char* side : {"row", "column"}) check_sum(related_comms_.at(side), 1001);
      }
    } else if (name == "splits") {
      make_splits(number);
    } else if (name == "use_splits") {
      // The ranks take turns at being so late that the others sleep.
      for (int index = 0; index < count_of_splits(); index += 1 + count_of_splits() / 8) {
        Comm& own = splits_.at(static_cast<std::size_t>(count_of_splits() - 1 - index));
        if (own.rank() == index % own.size())
          std::this_thread::sleep_for(std::chrono::milliseconds{5});
        check_sum(own, static_cast<std::size_t>(number));
        check_ring_of_sends(own, static_cast<std::size_t>(number));
      }
    } else if (name == "watch_splits") {
      for (Comm& own : splits_) {
        wait_until([&] { return own.status().has_value(); }, "status of a split");
        try {
          own.check();
        } catch (const Error& error) {
          expect(error.culprit_in_job() == number, error.what());
        }
      }
    } else if (name == "idle_splits") {
      while (count_of_splits() < number) splits_.push_back(comm_.split(0, 0));
    } else if (name == "healthy_splits") {
      for (Comm& own : splits_) own.check();
    } else if (name == "split_often") {
      split_often(comm_, number);
    } else if (name == "split_in_threads") {
      std::vector<std::jthread> threads(static_cast<std::size_t>(number));
      for (std::jthread& thread : threads)
        thread = std::jthread{[own = comm_.split(0, 0)]() mutable { split_often(own, 12); }};
    } else if (name == "drop") {
      comm_ = {};
    } else if (name == "second") {
      related_comms_["second"] = Comm::from_environment();
    } else if (name == "row_in_thread") {
      // The odd ranks take this many milliseconds between their two calls.
      check_row_in_thread(std::chrono::milliseconds{rank_ % 2 * number});
    } else if (name == "join_thread") {
      row_thread_ = {};
    } else {
      return false;
    }
    return true;
  }

  [[nodiscard]] int count_of_splits() const { return static_cast<int>(splits_.size()); }

  /// For ranks that are processes. Every other split has the ranks in reverse.
  void make_splits(int count) {
    for (int index = 0; index < count; ++index) {
      splits_.push_back(comm_.split(0, index % 2 == 0 ? comm_.rank() : -comm_.rank()));
      splits_.back().barrier();
    }
    wait_until([] { return Resources::now().threads == 1; }, "one thread");
  }

  /// Makes and destroys splits of changing shapes, whose links carry different amounts of data.
  static void split_often(Comm& parent, int rounds) {
    for (int round = 0; round < rounds; ++round) {
      Comm child = parent.split(parent.rank() % (1 + round / 4 % 2), round % 3 * -parent.rank());
      const std::size_t count = round % 5 == 4 ? 20'011 : static_cast<std::size_t>(1 + round);
      if (round % 7 != 6) check_sum(child, count);
      if (round % 2 == 1) check_ring_of_sends(child, count);
    }
  }

  void check_row_in_thread(std::chrono::milliseconds delay) {
    detail::Latch started;
    row_thread_ = std::jthread{report_errors, rank_, [this, delay, &started] {
                                 check_sum(related_comms_.at("row"), 1);
                                 started.open();
                                 std::this_thread::sleep_for(delay);
                                 check_sum(related_comms_.at("row"), 1);
                               }};
    started.wait();
  }

  bool act_as_process(const std::string& name) {
    if (name == "exit") {
      say(rank_, "done");
      std::exit(0);
    } else if (name == "die") {
      expect(std::raise(SIGKILL) == 0, "signal");
    } else if (name == "fork_loader") {
      fork_loader(rank_);
    } else if (name == "clone_loader") {
      clone_loader();
    } else if (name == "fork_and_call") {
      run_in_child([this] {
        report_errors(rank_, [this] { comm_.barrier(); });
        comm_.abort();
        comm_ = {};
      });
    } else if (name == "run_child") {
      expect(std::system("ls -l /proc/self/fd") == 0, "status of the child");

    } else if (name == "freeze") {
      expect(std::raise(SIGSTOP) == 0, "signal");
    } else {
      return false;
    }
    return true;
  }

  /// The steps that a rank takes alone.
  bool act(const std::string& name, int number) {
    if (name == "describe") {
      for (const std::string& line : split(comm_.describe(), '\n')) say(rank_, line);
    } else if (name == "place") {
      say(rank_, text("one of {}, local rank {}", comm_.size(), ccl::local_rank()));
    } else if (name == "sockets") {
      list_sockets(rank_);
    } else if (name == "narrow") {
      narrow_sockets(number);
    } else if (name == "ready") {
      say(rank_, "ready");
    } else if (name == "pause") {
      wait_for_end_of_input();
    } else if (name == "sleep") {
      std::this_thread::sleep_for(std::chrono::milliseconds{number});
    } else if (name == "throw") {
      throw std::runtime_error{"on purpose"};
    } else if (name == "abort") {
      comm_.abort();
    } else if (name == "abort_after_pause") {
      aborter_ = std::jthread{[this] {
        wait_for_end_of_input();
        comm_.abort();
      }};
    } else if (name == "healthy") {
      expect(!comm_.status(), "status");
      comm_.check();
    } else if (name == "watch") {
      wait_until([this] { return comm_.status().has_value(); }, "status");
      say(rank_, text("status {}", to_string(*comm_.status())));
      comm_.check();
    } else {
      return false;
    }
    return true;
  }

  /// An all_reduce that may fail, but must keep inside its buffer.
  template <class T, class Op>
  void fenced(std::size_t count, Op op) {
    constexpr std::size_t fence = 1 << 16;
    std::vector<T> memory(fence + count + fence, T{7});
    const std::span<T> all{memory};
    const auto intact = [](T value) { return value == T{7}; };
    report_errors(rank_, [&] { comm_.all_reduce(all.subspan(fence, count), op); });
    expect(std::ranges::all_of(all.first(fence), intact), "memory before the buffer");
    expect(std::ranges::all_of(all.last(fence), intact), "memory after the buffer");
  }

  /// In place and out of place, in memory that a link may send from without a copy.
  void check_registered(std::size_t part) {
    const auto size = static_cast<std::size_t>(comm_.size());
    const auto rank = static_cast<std::size_t>(comm_.rank());
    std::vector<std::size_t> memory(2 * size * part);
    const Registration registration = comm_.register_buffer(memory);
    const std::span in = std::span{memory}.first(size * part);
    for (const std::span<std::size_t> out : {std::span{memory}.last(in.size()), in}) {
      for (const bool reduces : {true, false}) {
        for (std::size_t i = 0; i < in.size(); ++i) in[i] = i * size + rank;
        reduces ? comm_.all_reduce(in, out, sum) : comm_.all_to_all(in, out);
        for (std::size_t i = 0; i < out.size(); ++i) {
          expect(out[i] == (reduces ? i * size * size + size * (size - 1) / 2
                                    : (rank * part + i % part) * size + i / part),
                 "registered buffer");
        }
      }
    }
  }

  /// Only a NIC can send this, from the pages that were registered.
  void send_unreadable(int peer) {
    const Numbers numbers = held_by(rank_, transfer_count);
    const std::size_t bytes = std::span{numbers}.size_bytes();
    const Result<detail::Mapping> pages = detail::Mapping::anonymous(bytes);
    const std::span copy{reinterpret_cast<Numbers::value_type*>(pages->data()), numbers.size()};
    std::ranges::copy(numbers, copy.begin());
    const Registration registration = comm_.register_buffer(copy);
    expect(::mprotect(pages->data(), bytes, PROT_NONE) == 0, "protection");
    comm_.send(copy, peer);
  }

  /// For ranks that are processes.
  void churn(int rounds) {
    check_sum(comm_, 1);
    check_split(comm_);
    wait_until([] { return Resources::now().threads == 1; }, "threads at the start");
    const Resources before = Resources::now();
    for (int round = 0; round < rounds; ++round) {
      Comm other = Comm::from_environment();
      check_sum(other, 1001);
      check_split(comm_);
      if (round % 10 != 0) continue;
      // Once it has heard from all here, they have all finished with the other.
      comm_.barrier();
      other.abort();
      other = other.shrink();
      check_sum(other, 1);
    }
    wait_until([&] { return Resources::now() == before; }, "resources at the end");
    // A rank that left would take its sockets out of the others' count.
    comm_.barrier();
  }

  Comm& comm_;
  /// The first, which it keeps through a shrink.
  int rank_;
  std::map<std::string, Comm> related_comms_;
  std::vector<Comm> splits_;
  std::jthread row_thread_;
  std::jthread aborter_;
  Numbers background_data_ = Numbers(transfer_count);
  Request background_;
};

}  // namespace ccl::testing
