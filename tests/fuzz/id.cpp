#include <ccl/detail/bootstrap/root_contact.hpp>

#include "fuzz.hpp"

using namespace ccl::detail;
using namespace ccl::testing;

static void check(FuzzInput input) {
  if (const auto bytes = id_from_text(input.words())) {
    insist(input.words().find(id_to_text(*bytes)) != std::string_view::npos);
    (void)RootContact::from_id(*bytes);
  }
  // The ID gets a valid checksum, which the fuzzer would never find.
  const auto contact = RootContact::from_id(encode_id(input.bytes()));
  if (!contact) return insist(contact.error().code() == ccl::Errc::invalid_argument);
  const auto again = RootContact::from_id(*id_from_text(id_to_text(contact->to_id())));
  insist(again && again->token == contact->token && again->address == contact->address &&
         again->other_addresses == contact->other_addresses);
  Routes routes = contact->other_addresses;
  routes.push_back(contact->address);
  insist(!routes_text(routes).empty());
}

CCL_FUZZ_WITH(check)
