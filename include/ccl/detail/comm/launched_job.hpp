#pragma once

#include "../../bootstrap/in_process.hpp"
#include "../bootstrap/launcher.hpp"
#include "../bootstrap/rendezvous.hpp"
#include "init.hpp"

// `from_environment`: every rank computes the root's address and token from what its launcher set.
namespace ccl::inline v1::detail {

/// With `where`, the root also checks that all ranks make the call at the same place.
[[gnu::cold]] inline RootBootstrap bootstrap_of(Launch launch, const Config& config,
                                                const Variables& environment,
                                                const std::source_location* where) {
  const bool derived = !launch.comm_id.empty() && !config.comm_id;
  RootBootstrap bootstrap{
      derived ? contact_of_launched_job(launch.comm_id, launch.job, config, environment)
      : launch.comm_id.empty() ? contact_of_local_job(launch.job, config)
                               : contact_at(launch.comm_id, config),
      launch.rank, launch.size};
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
  bootstrap_of(*launch, valid.config, environment, nullptr).withdraw(cause, valid.config);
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
  const RootBootstrap bootstrap = bootstrap_of(*launch, *config, environment, &where);
  if (!bootstrap.root) return bootstrap.root.error();
  return Init::run(AnyBootstrap::of(bootstrap), {bootstrap.root->token, bootstrap.root->address},
                   *config, transport);
}

}  // namespace ccl::inline v1::detail
