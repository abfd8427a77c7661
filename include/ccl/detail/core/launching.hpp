#pragma once

#include <span>
#include <utility>
#include <vector>

#include "../../bootstrap/in_process.hpp"
#include "../base/function.hpp"
#include "../control/launcher.hpp"
#include "../os/parallel.hpp"
#include "erasure.hpp"

// The ways to join that need no ID from the user.
namespace ccl::inline v1::detail {

/// Tells the job of a bad setting, if the valid ones say where the job is.
[[gnu::cold]] inline void withdraw_from_launched_job(const Config& given, const Error& cause) {
  Settings valid{.config = given};
#if !defined(CCL_NO_ENV)
  const Variables environment = read_environment();
  const Result<SettingsFiles> files = read_settings_files(settings_paths(environment));
  std::vector<const Variables*> sources{&environment};
  if (files) {
    for (const Variables& file : files->files) sources.push_back(&file);
  }
  for (const Setting& row : settings_table) {
    if (!row.show(given)) (void)look_up_setting(row, sources, valid);
  }
#endif
  const Result<Launch> launch = detect_launch(valid.config);
  if (!launch || launch->size == 1) return;
  const Result<UniqueId> id = launch_id(launch->comm_id, launch->job, valid.config);
  if (id) SocketBootstrap{*id, launch->rank, launch->size}.withdraw(cause, valid.config);
}

template <Transport T>
Result<CoreSlot> join_launched_job(const Config& given) {
  const Result<Config> config = resolve_settings(given);
  if (!config) {
    withdraw_from_launched_job(given, config.error());
    return config.error();
  }
  const Result<Launch> launch = detect_launch(*config);
  if (!launch) return launch.error();
  if (launch->size == 1) return join<T>(InProcessBootstrap::create(1)[0], *config);
  const Result<UniqueId> id = launch_id(launch->comm_id, launch->job, *config);
  if (!id) return id.error();
  const SocketBootstrap bootstrap{*id, launch->rank, launch->size};
  return join<T>(bootstrap, *config);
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
