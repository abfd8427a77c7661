#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "../os/identity.hpp"
#include "../os/random.hpp"
#include "../util/log.hpp"
#include "checks.hpp"
#include "rendezvous.hpp"

namespace ccl::inline v1::detail {

/// The bootstrap through a root, which `SocketBootstrap` and `from_environment` both use.
struct RootBootstrap {
  Result<RootContact> root;
  int own_rank = 0;
  int job_size = 1;
  /// These two are set only for ranks that derived the root's address from their launcher.
  CallSite site{};
  std::string advice{};

  [[nodiscard]] int rank() const { return own_rank; }
  [[nodiscard]] int size() const { return job_size; }

  [[nodiscard]] Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const {
    return send(offer, std::nullopt, config, timeout_of(config));
  }

  void withdraw(const Error& cause, const Config& config) const {
    const std::string_view message = cause.what();
    const Error brief{cause.code(), std::string{message.substr(0, max_withdrawal_text)}};
    (void)send({}, brief, config, std::chrono::milliseconds{500});
  }

 private:
  [[nodiscard, gnu::cold]] MaybeError check(ByteView offer, const Config& config) const {
    if (size() < 1 || size() > max_rendezvous_ranks)
      return invalid_argument("the size is {}; it must be from 1 to {}", size(),
                              max_rendezvous_ranks);
    if (MaybeError error = check_rank(rank(), size())) return error;
    if (offer.size() > max_rendezvous_offer)
      return invalid_argument("a rank offers {} bytes; the limit is {}", offer.size(),
                              max_rendezvous_offer);
    if (config.name && config.name->size() > max_rendezvous_name)
      return invalid_argument("Config::name is longer than {} bytes", max_rendezvous_name);
    return {};
  }

  [[nodiscard, gnu::cold]] Result<std::vector<Bytes>> send(
      ByteView offer, const MaybeError& withdrawal, const Config& config,
      std::chrono::milliseconds timeout) const {
    if (!root) return root.error();
    if (const MaybeError error = check(offer, config)) return *error;
    const Result<Key> nonce = random_key();
    if (!nonce) return nonce.error();
    const JoinRequest request{
        .nonce = *nonce,
        .process = process_mark(),
        .thread = thread_mark(),
        .rank = rank(),
        .size = size(),
        // A rank may withdraw because its timeout is not valid.
        .timeout = std::max(timeout_of(config), std::chrono::milliseconds{0}),
        .name = config.name.value_or(""),
        .origin = text("process {} on {}", ::getpid(), own_host_name().substr(0, 64)),
        .offer = copy_bytes(offer),
        .withdrawal = withdrawal,
        .site = site};
    const auto warn = [&](const std::string& message) {
      if (withdrawal) return;
      if (const Result<Log> log = Log::open(config, rank())) log->warn_once(message);
    };
    return Rendezvous::run(*root, request, {timeout, advice, warn});
  }
};

}  // namespace ccl::inline v1::detail
