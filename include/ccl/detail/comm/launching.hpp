#pragma once

#include <source_location>
#include <span>
#include <utility>
#include <vector>

#include "../../bootstrap/in_process.hpp"
#include "../api/erasure.hpp"
#include "../bootstrap/launcher.hpp"
#include "../os/parallel.hpp"
#include "../util/function.hpp"

// The ways to join that need no ID from the user.
namespace ccl::inline v1::detail {

[[gnu::cold]] inline Result<SocketBootstrap> bootstrap_of(Launch launch, const Config& config,
                                                          const Variables& environment,
                                                          const std::source_location* where) {
  const bool derived = !launch.comm_id.empty() && !config.comm_id;
  const Result<UniqueId> id =
      derived
          ? IdAccess::make(contact_of_launched_job(launch.comm_id, launch.job, config, environment))
          : launch_id(launch.comm_id, launch.job, config);
  if (!id) return id.error();
  if (derived) {
    launch.advice = text("; only ranks of the same run of {} get in, {}", launch.launcher,
                         config.secret ? "with the same CCL_SECRET"
                                       : "with the same key in ~/.ccl.key, so hosts that share no "
                                         "home need the same CCL_SECRET on every rank");
  }
  CallSite site;
  if (where != nullptr && !config.name) {
    site = record_call(*where, siphash({}, bytes_of(text("{} {}", launch.rank, id->to_string()))));
  }
  SocketBootstrap bootstrap{*id, launch.rank, launch.size};
  BootstrapAccess::set_launch(bootstrap, std::move(site), std::move(launch.advice));
  return bootstrap;
}

/// Tells the job of a bad setting, if the valid ones say where the job is.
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
  const Result<SocketBootstrap> bootstrap =
      bootstrap_of(*launch, valid.config, environment, nullptr);
  if (bootstrap) bootstrap->withdraw(cause, valid.config);
}

template <Transport T>
Result<CoreSlot> join_launched_job(const Config& given, const std::source_location& where) {
  const Result<Config> config = resolve_settings(given);
  if (!config) {
    withdraw_from_launched_job(given, config.error());
    return config.error();
  }
  const Variables environment = read_environment();
  const Result<Launch> launch = detect_launch(given, *config, environment);
  if (!launch) return launch.error();
  if (launch->size == 1) return join<T>(InProcessBootstrap::create(1)[0], *config);
  const Result<SocketBootstrap> bootstrap = bootstrap_of(*launch, *config, environment, &where);
  if (!bootstrap) return bootstrap.error();
  return join<T>(*bootstrap, *config);
}

/// Gives rank r a thread with `devices[r]` current, and calls `then(r, its core or error)` there.
template <Transport T>
MaybeError join_as_threads(const std::vector<int>& devices, const Config& config,
                           const Function<void(int, Result<CoreSlot>)>& then) {
  const int size = static_cast<int>(devices.size());
  if (size == 0) return invalid_argument("a communicator needs at least one rank");
  const std::vector<InProcessBootstrap> bootstraps = InProcessBootstrap::create(size);
  return run_in_parallel(size, [&](int rank) {
    const auto index = static_cast<std::size_t>(rank);
    const MaybeError error = DevicesOf<T>::select(devices[index]);
    if (error) bootstraps[index].withdraw(*error, config);
    then(rank, error ? Result<CoreSlot>{*error} : join<T>(bootstraps[index], config));
  });
}

}  // namespace ccl::inline v1::detail
