#pragma once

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
  /// False if the job has other sessions, whose ranks keep the root running.
  bool starts_root = true;
  /// If every rank lists some ranks here, `exchange` leaves the offers of the rest empty.
  std::vector<int> wanted{};
  /// Receives the root's token, which differs from that in `root` if this rank got in by another.
  Key* token_of_root = nullptr;
  /// Given by a rank that listens only on loopback. If the job turns out to have other hosts,
  /// `exchange` sets it and fails, and the rank must join again with addresses for them.
  bool* found_other_hosts = nullptr;

  [[nodiscard]] int rank() const { return own_rank; }
  [[nodiscard]] int size() const { return job_size; }

  [[nodiscard]] Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const {
    return send(offer, std::nullopt, config);
  }

  void withdraw(const Error& cause, const Config& config) const {
    const std::string_view message = cause.what();
    const Error brief{cause.code(), std::string{message.substr(0, max_withdrawal_text)}};
    (void)send({}, brief, config);
  }

 private:
  [[nodiscard, gnu::cold]] Result<std::vector<Bytes>> send(ByteView offer,
                                                           const MaybeError& withdrawal,
                                                           const Config& config) const {
    if (!root) return root.error();
    if (root->kind == RootKind::invitation)
      return invalid_argument("the ID is from invite(), so pass it to Communicator::join");
    if (size() < 1 || size() > max_rendezvous_ranks)
      return invalid_argument("the size is {}; it must be from 1 to {}", size(),
                              max_rendezvous_ranks);
    if (MaybeError error = check_rank(rank(), size())) return *error;
    if (offer.size() > max_rendezvous_offer)
      return invalid_argument("a rank offers {} bytes; the limit is {}", offer.size(),
                              max_rendezvous_offer);
    if (config.name && config.name->size() > max_rendezvous_name)
      return invalid_argument("Config::name is longer than {} bytes", max_rendezvous_name);

    const Result<Key> nonce = random_key();
    if (!nonce) return nonce.error();
    if (root->fixed() && starts_root && rank() == 0 && withdrawal &&
        withdrawal->code() == Errc::system) {
      if (Result<Listener> listener =
              RootPlacement{*root, Routes(1, root->address), config}.listen()) {
        Root::refuse_all(std::move(*listener), root->token, could_not_join(0, *withdrawal));
        return *withdrawal;
      }
    }
    const JoinRequest request{
        .nonce = *nonce,
        .process = process_hash(),
        .thread = thread_hash(),
        .rank = rank(),
        .size = size(),
        // A rank may withdraw because its timeout is not valid.
        .timeout = std::max(timeout_of(config), std::chrono::milliseconds{0}),
        .name = config.name.value_or(""),
        .origin = text("process {} on {}", ::getpid(), own_host_name().substr(0, 64)),
        .offer = copy_bytes(offer),
        .withdrawal = withdrawal,
        .site = site,
        .wanted = wanted,
        .address_hash = root->address_hash(),
        .assumes_one_host = found_other_hosts != nullptr && !withdrawal};
    const Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    Rendezvous rendezvous{**loop, *root, request, config, advice, starts_root};
    Result<std::vector<Bytes>> table = rendezvous.run();
    if (token_of_root != nullptr) *token_of_root = rendezvous.token_of_root();
    if (found_other_hosts != nullptr) *found_other_hosts = rendezvous.found_other_hosts();
    return table;
  }
};

}  // namespace ccl::inline v1::detail
