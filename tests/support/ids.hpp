#pragma once

#include <bit>
#include <ccl/detail/bootstrap/root_contact.hpp>
#include <ccl/unique_id.hpp>
#include <string_view>

namespace ccl::testing {

inline UniqueId id_of(const detail::RootContact& contact) {
  return std::bit_cast<UniqueId>(contact.to_id());
}

inline detail::RootContact contact_in(const UniqueId& id) {
  return *detail::RootContact::from_id(std::bit_cast<detail::IdBytes>(id));
}

/// Returns the ID that `from_environment` derives for a job.
inline Result<UniqueId> launch_id(std::string_view comm_id, std::string_view job,
                                  const Config& config) {
  if (comm_id.empty()) return id_of(detail::contact_of_local_job(job, config));
  const Result<detail::RootContact> contact = detail::contact_at(comm_id, config);
  if (!contact) return contact.error();
  return id_of(*contact);
}

}  // namespace ccl::testing
