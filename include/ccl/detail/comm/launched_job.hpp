#pragma once

#include "../../bootstrap/in_process.hpp"
#include "../bootstrap/published_root.hpp"
#include "../bootstrap/root_bootstrap.hpp"
#include "init.hpp"

// `from_environment`: every rank computes the root's address and token from what its launcher set.
namespace ccl::inline v1::detail {

[[gnu::cold]] inline Result<RootContact> contact_of(const Launch& launch, const Config& config,
                                                    const Variables& environment) {
  Result<RootContact> root =
      launch.channel != LauncherChannel::none ? published_root(launch, config, environment)
      : launch.comm_id.empty()                ? contact_of_local_job(launch.job, config)
      : config.comm_id                        ? contact_at(launch.comm_id, config)
                       : contact_of_launched_job(launch.comm_id, launch.job, config, environment);
  if (!root) return root;
  root->hosts = launch.hosts;
  root->shares_port = config.port_range && !config.comm_id && !root->address.is_unix();
  if (root->address.is_unix()) {
    root->remote_port = launch.remote_port;
    root->remote_job = launch.remote_job;
  }
  return root;
}

/// With `where`, the root also checks that all ranks make the call at the same place.
[[gnu::cold]] inline RootBootstrap bootstrap_of(Launch launch, const Config& config,
                                                const Variables& environment,
                                                const std::source_location* where) {
  const bool derived = !launch.comm_id.empty() && !config.comm_id;
  RootBootstrap bootstrap{contact_of(launch, config, environment), launch.rank, launch.size};
  bootstrap.advice =
      !derived ? std::move(launch.advice)
               : text("; only ranks of the same run of {} get in, {}", launch.launcher,
                      config.secret ? "with the same CCL_SECRET"
                                    : "with the same key in ~/.ccl.key, so hosts that share no "
                                      "home need the same CCL_SECRET on every rank");
  if (bootstrap.root && where != nullptr && !config.name) {
    const Key rank{static_cast<std::uint64_t>(launch.rank), 0};
    bootstrap.site = record_call(*where, siphash(rank, bootstrap.root->to_id()));
  }
  return bootstrap;
}

/// Tells the job that this rank has a bad setting, if the valid settings say where the job is.
[[gnu::cold]] inline void withdraw_from_launched_job(const Config& given, const Error& cause) {
  Settings valid{.config = given};
  const Variables environment = read_environment();
#if !defined(CCL_NO_ENV)
  const Result<SettingsFiles>& files = settings_files(given, environment);
  std::vector<const Variables*> sources{&environment};
  if (files) {
    for (const Variables& file : files->files) sources.push_back(&file);
  }
  for (const Setting& row : settings_table) {
    if (!row.show(given)) (void)look_up_setting(row, sources, valid);
  }
#endif
  const Result<Launch> launch = detect_launch(given, valid.config, environment);
  if (!launch || launch->size == 1) return;
  // This rank must not wait long for mpirun to give it rank 0's address.
  valid.config.timeout =
      launch->channel == LauncherChannel::none ? valid.config.timeout : std::chrono::seconds{1};
  bootstrap_of(*launch, valid.config, environment, nullptr).withdraw(cause, valid.config);
}

/// A rank whose root is on a local address listens only on loopback, until it learns that its job
/// has other hosts.
[[gnu::visibility("hidden")]] inline Result<CoreSlot> join_at_root(RootBootstrap& bootstrap,
                                                                   const Config& config,
                                                                   TransportFactory transport) {
  // Remembering the job saves its later communicators the wait. The number publishes nothing else.
  static std::atomic<std::uint64_t> job_with_other_hosts{0};
  RootContact& root = *bootstrap.root;
  const std::uint64_t job = id_checksum(root.to_id());
  root.had_other_hosts = job_with_other_hosts.load(std::memory_order_relaxed) == job;
  InitOptions options{root.token, root.address};
  bootstrap.token_of_root = &options.token;
  if (root.is_local() && !root.had_other_hosts) {
    bootstrap.found_other_hosts = &root.had_other_hosts;
    Result<CoreSlot> core = Init::run(AnyBootstrap::of(bootstrap), options, config, transport);
    if (!root.had_other_hosts) return core;
    job_with_other_hosts.store(job, std::memory_order_relaxed);
    bootstrap.found_other_hosts = nullptr;
  }
  if (root.address.is_unix()) options.root = SocketAddress::loopback().with_port(root.remote_port);
  if (options.root.is_loopback()) options.root = options.root.on_any_interface();
  return Init::run(AnyBootstrap::of(bootstrap), options, config, transport);
}

inline Result<CoreSlot> join_launched_job(const Config& given, TransportFactory transport,
                                          const std::source_location& where) {
  const Result<Config> config = resolve_settings(given);
  if (!config) {
    withdraw_from_launched_job(given, config.error());
    return config.error();
  }
  const Variables environment = read_environment();
  const Result<Launch> launch = detect_launch(given, *config, environment);
  if (!launch) return launch.error();
  if (launch->size == 1)
    return Init::run(AnyBootstrap::of(InProcessBootstrap::create(1)[0]), {}, *config, transport);
  RootBootstrap bootstrap = bootstrap_of(*launch, *config, environment, &where);
  if (!bootstrap.root) return bootstrap.root.error();
  bootstrap.wanted = first_peers(launch->rank, launch->size);
  return join_at_root(bootstrap, *config, transport);
}

}  // namespace ccl::inline v1::detail
