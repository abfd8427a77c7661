#include <ccl/detail/util/function.hpp>
#include <ccl/result.hpp>
#include <memory>
#include <string>
#include <utility>

#include "support/catch.hpp"

namespace {

using ccl::Errc;
using ccl::Error;
using ccl::Result;
using ccl::detail::Function;

}  // namespace

TEST_CASE("a Result holds a value or an error through copies and assignments") {
  const auto owner = std::make_shared<int>(7);
  {
    const Result<std::shared_ptr<int>> value = owner;
    Result<std::shared_ptr<int>> other = value;
    CHECK(owner.use_count() == 3);
    other = Error{Errc::timeout, "late", 2};
    CHECK(owner.use_count() == 2);
    const Result<std::shared_ptr<int>> failed = other;
    REQUIRE_FALSE(static_cast<bool>(failed));
    CHECK(failed.error().culprit() == 2);
    CHECK(std::string{failed.error().what()} == "late");
    other = value;
    CHECK(**other == 7);
  }
  CHECK(owner.use_count() == 1);
  STATIC_REQUIRE_FALSE(std::is_copy_constructible_v<Result<std::unique_ptr<int>>>);
}

TEST_CASE("a Function owns what its callable has captured") {
  const auto owner = std::make_shared<int>(7);
  {
    Function<int(int)> boxed = [owner](int more) { return *owner + more; };
    Function<int(int)> small = [factor = 3](int value) { return factor * value; };
    const Function<int(int)> copy = boxed;
    CHECK(owner.use_count() == 3);
    boxed.swap(small);
    CHECK(boxed(2) == 6);
    CHECK(std::exchange(small, {})(2) == 9);
    CHECK_FALSE(static_cast<bool>(small));
    CHECK(owner.use_count() == 2);
    CHECK(copy(1) == 8);
  }
  CHECK(owner.use_count() == 1);
}
