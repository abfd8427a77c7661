#pragma once

#include <memory>
#include <utility>
#include "../util/function.hpp"

namespace ccl::inline v1::detail {

/// A function that is called many times, and may destroy the object that holds it.
template <class... Arguments>
class Callback {
 public:
  explicit Callback(Function<void(Arguments...)> function)
      : function_{std::make_shared<Function<void(Arguments...)>>(std::move(function))} {}
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

  /// False if the holder is gone, and must not be touched again.
  bool operator()(Arguments... arguments) const {
    const auto running = function_;
    (*running)(std::move(arguments)...);
    return running.use_count() > 1;
  }

 private:
  std::shared_ptr<Function<void(Arguments...)>> function_;
};

}  // namespace ccl::inline v1::detail
