#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "../../transport.hpp"

namespace ccl::inline v1::detail {

/// A communicator's links, made when first needed.
class LinkTable {
 public:
  using Connect = std::function<Result<std::unique_ptr<Link>>(const LinkSpec&)>;

  /// The links of one channel, by peer.
  struct Row {
    std::vector<std::unique_ptr<Link>> links;
    int linked = 0;

    Link* operator[](int peer) const { return links[static_cast<std::size_t>(peer)].get(); }
  };

  LinkTable(int size, int channels, std::size_t largest_payload, Connect connect)
      : size_{size},
        largest_payload_{largest_payload},
        connect_{std::move(connect)},
        rows_(static_cast<std::size_t>(channels)) {}

  Row& row(int channel) {
    Row& row = rows_[static_cast<std::size_t>(channel)];
    if (row.links.empty()) row.links.resize(static_cast<std::size_t>(size_));
    return row;
  }

  Result<Link*> connect(int channel, int peer) {
    auto link = connect_({peer, static_cast<std::uint32_t>(channel), largest_payload_});
    if (!link) return link.error();
    ++row(channel).linked;
    return (row(channel).links[static_cast<std::size_t>(peer)] = std::move(*link)).get();
  }

 private:
  int size_;

  std::size_t largest_payload_;
  Connect connect_;
  std::vector<Row> rows_;
};

}  // namespace ccl::inline v1::detail
