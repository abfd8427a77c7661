#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../bootstrap.hpp"
#include "../bytes.hpp"
#include "../config.hpp"
#include "../detail/bootstrap/rendezvous.hpp"
#include "../detail/os/identity.hpp"
#include "../detail/os/process_mark.hpp"
#include "../detail/os/random.hpp"
#include "../detail/util/deadline.hpp"
#include "../detail/util/log.hpp"
#include "../detail/util/text.hpp"
#include "../result.hpp"
#include "../unique_id.hpp"

namespace ccl::inline v1 {

namespace detail {
struct BootstrapAccess;
}  // namespace detail

/// Ranks meet at the root that an ID names, over IPv4, IPv6 or a unix socket.
class SocketBootstrap {
 public:
  /// The arguments are checked by `exchange`.
  SocketBootstrap(const UniqueId& id, int rank, int size) noexcept
      : id_{id}, rank_{rank}, size_{size} {}

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const {
    return attend(offer, std::nullopt, config, detail::timeout_of(config));
  }

  /// Tells the ranks that are joining why this one will not. Gives up on a root that does not
  /// answer in half a second.
  void withdraw(const Error& cause, const Config& config) const {
    const std::string_view words = cause.what();
    const Error brief{cause.code(), std::string{words.substr(0, detail::max_withdrawal_text)}};
    (void)attend({}, brief, config, std::chrono::milliseconds{500});
  }

 private:
  friend detail::BootstrapAccess;

  static constexpr int max_size = detail::max_rendezvous_ranks;
  static constexpr std::size_t max_offer = detail::max_rendezvous_offer;

  [[nodiscard, gnu::cold]] MaybeError check(ByteView offer, const Config& config) const {
    using detail::invalid_argument;
    if (size_ < 1 || size_ > max_size) {
      return invalid_argument("the size is {}; it must be from 1 to {}", size_, max_size);
    }
    if (MaybeError error = detail::check_rank(rank_, size_)) return error;
    if (offer.size() > max_offer) {
      return invalid_argument("a rank offers {} bytes; the limit is {}", offer.size(), max_offer);
    }
    if (config.name && config.name->size() > detail::max_rendezvous_name) {
      return invalid_argument("Config::name is longer than {} bytes", detail::max_rendezvous_name);
    }
    return std::nullopt;
  }

  [[gnu::cold]] static std::string origin() {
    return detail::text("process {} on {}", ::getpid(), detail::own_host_name().substr(0, 64));
  }

  [[gnu::cold]] Result<std::vector<Bytes>> attend(ByteView offer, const MaybeError& withdrawal,
                                                  const Config& config,
                                                  std::chrono::milliseconds patience) const {
    const Result<detail::RootContact> root = detail::IdAccess::contact(id_);
    if (!root) return root.error();
    if (const MaybeError error = check(offer, config)) return *error;
    const Result<detail::Key> nonce = detail::random_key();
    if (!nonce) return nonce.error();
    const detail::JoinRequest join{
        .nonce = *nonce,
        .process = detail::process_mark(),
        .thread = detail::thread_mark(),
        .rank = rank_,
        .size = size_,
        // A rank may withdraw because its timeout is not valid.
        .timeout = std::max(detail::timeout_of(config), std::chrono::milliseconds{0}),
        .name = config.name.value_or(""),
        .origin = origin(),
        .offer = Bytes(offer.begin(), offer.end()),
        .withdrawal = withdrawal,
        .site = site_};
    const auto warn = [&](const std::string& words) {
      if (withdrawal) return;
      if (const Result<detail::Log> log = detail::Log::open(config, rank_)) log->warn_once(words);
    };
    return detail::Rendezvous::attend(*root, join, {patience, advice_, warn});
  }

  UniqueId id_;
  int rank_;
  int size_;
  /// Only for ranks that have found the ID for themselves.
  detail::CallSite site_;
  std::string advice_;
};

static_assert(Bootstrap<SocketBootstrap>);

namespace detail {

struct BootstrapAccess {
  static void set_launch(SocketBootstrap& bootstrap, CallSite site, std::string advice) {
    bootstrap.site_ = std::move(site);
    bootstrap.advice_ = std::move(advice);
  }

  /// For an ID that `exchange` will refuse, these give zeros and an empty address.
  static Key token(const SocketBootstrap& bootstrap) {
    const Result<RootContact> contact = IdAccess::contact(bootstrap.id_);
    return contact ? contact->token : Key{};
  }
  static SocketAddress root(const SocketBootstrap& bootstrap) {
    const Result<RootContact> contact = IdAccess::contact(bootstrap.id_);
    return contact ? contact->address : SocketAddress{};
  }
};

}  // namespace detail
}  // namespace ccl::inline v1
