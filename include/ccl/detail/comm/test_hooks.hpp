#pragma once

#include <bit>

#include "../../bootstrap/socket.hpp"
#include "../bootstrap/root_contact.hpp"
#include "init.hpp"

// What the tests need in order to join with a plan of their own, and to look into IDs.
namespace ccl::inline v1::detail {

template <Transport T, Bootstrap B>
Result<CoreSlot> join(B& bootstrap, const Config& config, Plan plan) {
  return Init::run(AnyBootstrap::of(bootstrap), {.plan = std::move(plan)}, config,
                   transport_factory<T>());
}

struct IdAccess {
  static Result<UniqueId> make(const Result<RootContact>& contact) {
    if (!contact) return contact.error();
    return std::bit_cast<UniqueId>(contact->to_id());
  }
};

inline Result<UniqueId> launch_id(std::string_view comm_id, std::string_view job,
                                  const Config& config) {
  return IdAccess::make(comm_id.empty() ? contact_of_local_job(job, config)
                                        : contact_at(comm_id, config));
}

struct BootstrapAccess {
  struct Given {
    UniqueId id;
    int rank;
    int size;
  };
  static RootContact contact(const UniqueId& id) {
    const Result<RootContact> contact = RootContact::from_id(std::bit_cast<IdBytes>(id));
    return contact ? *contact : RootContact{};
  }
  static Key token(const Given& given) { return contact(given.id).token; }
  static SocketAddress root(const Given& given) { return contact(given.id).address; }
};

}  // namespace ccl::inline v1::detail
