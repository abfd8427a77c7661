#pragma once

#include <thread>

#include "../os/listening.hpp"
#include "../os/log.hpp"
#include "launcher.hpp"
#include "pmi.hpp"
#include "pmix.hpp"
#include "rank_errors.hpp"
#include "rendezvous_wire.hpp"
#include "root_contact.hpp"

// mpirun's variables do not say which host has rank 0. So rank 0 picks a port and a random token,
// and publishes them with its addresses through mpirun, once for all communicators of the job.

namespace ccl::inline v1::detail {

/// Each communicator binds the port anew, so it is not one that the kernel gives to connections.
[[gnu::cold]] inline Result<RootContact> pick_root(const Config& config) {
  const Result<Key> token = random_key();
  const Result<Key> seed = random_key();
  if (!token || !seed) return (token ? seed : token).error();
  Routes routes;
  if (Result<NetworkListener> probe = listen_for_peers(config, {})) {
    routes.swap(probe->routes);
  } else {
    return probe.error();
  }
  const std::optional<PortRange>& range = config.port_range;
  const int tries = range ? range->last - range->first + 1 : 100;
  for (int i = 0;; ++i) {
    const auto port = range
                          ? static_cast<std::uint16_t>(range->last - i)
                          : derived_port(static_cast<std::uint32_t>((*seed)[0]) + std::int64_t{i});
    const Result<Listener> listener = has_interface_filter(ifname_setting(config))
                                          ? listen_on(routes.front().with_port(port))
                                          : listen_on_all(port, config);
    if (!listener && i + 1 < tries) continue;
    if (!listener) return listener.error();
    for (SocketAddress& route : routes) route = route.with_port(port);
    return contact_of_listener(RootKind::published, *token, 0, routes);
  }
}

/// Returns the job's entry, which is an ID as text. Rank 0 makes it, and the others wait for that.
[[gnu::cold]] inline Result<std::string> fetch_entry(NameService& service, const Launch& launch,
                                                     const Config& config) {
  const std::chrono::milliseconds timeout = timeout_of(config);
  const auto missing = [&](std::chrono::milliseconds waited) {
    return rank_error(Errc::timeout, 0,
                      "rank 0 did not join within {}: it has not given its address to {}'s mpirun",
                      duration_text(waited), launch.launcher);
  };
  RunningClock clock;
  const Clock::time_point start = clock.now();
  while (true) {
    Result<std::string> entry = service.look_up();
    if (!entry) return needs_address_error(launch, entry.error().what());
    if (!entry->empty()) return entry;
    if (launch.rank == 0) break;
    const Clock::time_point now = clock.now();
    if (now >= deadline_after(timeout, start)) return missing(timeout);
    if (now >= start + warning_delay(timeout)) {
      const Result<Log> log = Log::open(config, launch.rank);
      if (log) log->warn_once(missing(warning_delay(timeout)).what());
    }
    const Clock::time_point until =
        now + std::clamp<Clock::duration>((now - start) / 4,
                                          std::chrono::milliseconds{1 + launch.size / 64},
                                          longest_pause(launch.size));
    for (Clock::time_point time = now; time < until; time = clock.now()) {
      std::this_thread::sleep_for(std::min<Clock::duration>(until - time, RunningClock::max_sleep));
    }
  }
  const Result<RootContact> root = pick_root(config);
  if (!root) return root.error();
  std::string entry = id_to_text(root->to_id());
  if (const MaybeError error = service.publish(entry))
    return needs_address_error(launch, error->what());
  return entry;
}

[[gnu::cold, gnu::visibility("hidden")]] inline Result<RootContact> published_root(
    const Launch& launch, const Config& config, const Variables& environment) {
  // The channel serves one thread at a time, and MPI_Finalize may close it after the first use.
  static std::mutex mutex;
  static IdBytes id{};
  const std::lock_guard lock{mutex};
  if (id != IdBytes{}) return RootContact::from_id(id);

  Pmi pmi;
  Pmix pmix;
  const bool is_pmi = launch.channel == LauncherChannel::pmi;
  if (const MaybeError error = is_pmi ? pmi.connect(environment, timeout_of(config))
                                      : pmix.connect(environment, timeout_of(config))) {
    return needs_address_error(launch, error->what());
  }
  const Result<std::string> entry =
      fetch_entry(is_pmi ? static_cast<NameService&>(pmi) : pmix, launch, config);
  const Result<IdBytes> fetched = entry ? id_from_text(*entry) : entry.error();
  if (!fetched) return fetched.error();
  id = *fetched;
  return RootContact::from_id(id);
}

}  // namespace ccl::inline v1::detail
