#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <deque>
#include <list>
#include <random>

#include "checked_calls.hpp"

// Checked sends and receives with tags.
namespace ccl::testing {

/// Returns another handle on the communicator. Host calls do not depend on its type, so with this
/// they are compiled once for all stacks.
template <class Transport>
Communicator<> untyped(Communicator<Transport>& comm) {
  Communicator<> plain;
  detail::CommunicatorAccess::any(plain) = detail::CommunicatorAccess::any(comm);
  return plain;
}

/// All ranks draw the same messages from a seed. Each starts its sends, and then receives in a
/// random order and in random ways.
class RandomMessages {
 public:
  RandomMessages(Communicator<>& comm, unsigned seed)
      : comm_{comm},
        own_random_{seed + 1000 * static_cast<unsigned>(comm.rank() + 1)},
        expected_(static_cast<std::size_t>(comm.size())) {
    std::mt19937 random{seed};
    const auto draw = [&](std::size_t limit) { return static_cast<int>(random() % limit); };
    for (int number = 0; number < 40 * comm.size(); ++number) {
      const int from = draw(expected_.size());
      const int to = draw(expected_.size());
      const int tag = draw(tags.size());
      // The longest are more than a receiver keeps for later.
      constexpr std::array limits{1U, 4U, 4U, 600U, 600U, 20'000U, 20'000U, 400'000U};
      const int count = tag == 0 ? 3 : draw(limits[random() % limits.size()]);
      if (from == comm.rank()) {
        const Numbers& data = buffers_.emplace_back(content({number, count}));
        requests_.push_back(comm.send(data, to, Tag{detail::item(tags, tag)}, async));
      }
      if (to != comm.rank()) continue;
      queue(from, tag).push_back({number, count});
      order_.push_back(tag);
    }
    std::shuffle(order_.begin(), order_.end(), own_random_);
  }

  void receive_all() {
    for (const int tag : order_) receive(tag);
    std::shuffle(requests_.begin(), requests_.end(), own_random_);
    for (Request& request : requests_) request.wait();
    for (const auto& [data, message] : posted_) expect(*data == content(message), "async recv");
    comm_.barrier();
  }

 private:
  /// All messages with the first tag have the same length.
  static constexpr std::array tags{7, 0, 1, 64, INT_MAX};

  struct Message {
    int number;
    int count;
  };

  static Numbers content(Message message) {
    return held_by(message.number, static_cast<std::size_t>(message.count));
  }

  std::deque<Message>& queue(int from, int tag) {
    return detail::item(detail::item(expected_, from), tag);
  }

  Message take(int from, int tag) {
    expect(from >= 0 && from < comm_.size() && !queue(from, tag).empty(), "source");
    const Message message = queue(from, tag).front();
    queue(from, tag).pop_front();
    return message;
  }

  void receive(int index) {
    const Tag tag{detail::item(tags, index)};
    const auto way = own_random_() % 6;
    if (index == 0 && way < 3) {
      Numbers data(3);
      Request request = comm_.recv(data, any_source, tag, async);
      request.wait();
      return expect(data == content(take(request.source(), index)), "recv from any source");
    }
    int from = static_cast<int>(own_random_() % expected_.size());
    while (queue(from, index).empty()) from = (from + 1) % comm_.size();
    if (way < 2) {
      const MessageInfo found = comm_.probe(way == 0 ? any_source : from, tag);
      expect(way == 0 || found.source == from, "source of a probe");
      from = found.source;
      Numbers data(found.bytes / sizeof(std::int64_t));
      comm_.recv(data, from, tag);
      return expect(data == content(take(from, index)), "recv after a probe");
    }
    const Message message = take(from, index);
    Numbers& data = buffers_.emplace_back(static_cast<std::size_t>(message.count));
    way == 2 ? comm_.recv(data, from, tag)
             : requests_.push_back(comm_.recv(data, from, tag, async));
    posted_.emplace_back(&data, message);
  }

  Communicator<>& comm_;
  std::mt19937 own_random_;
  /// The messages that are still to come, by source and by the index of their tag.
  std::vector<std::array<std::deque<Message>, tags.size()>> expected_;
  std::vector<int> order_;
  std::list<Numbers> buffers_;
  std::vector<std::pair<const Numbers*, Message>> posted_;
  std::vector<Request> requests_;
};

/// Takes a step of a `Script` whose number is a tag or a seed. Returns false if it is another step.
inline bool call_with_tag(Communicator<> comm, const std::string& name, int number) {
  Numbers data = held_by(comm.rank(), 1);
  if (name == "random_tags") {
    RandomMessages{comm, static_cast<unsigned>(number)}.receive_all();
  } else if (name == "send_tag") {
    comm.send(data, 0, Tag{number});
  } else if (name == "recv_tag") {
    comm.recv(data, comm.rank() == 0 ? 1 : 0, Tag{number});
  } else if (name == "recv_any") {
    const int source = comm.probe(any_source, Tag{number}).source;
    comm.recv(data, source, Tag{number});
    expect(data == held_by(source, 1), "recv from any source");
  } else {
    return false;
  }
  return true;
}

}  // namespace ccl::testing
