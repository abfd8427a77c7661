#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "../../bytes.hpp"
#include "../../error.hpp"

namespace ccl::inline v1::detail {

static_assert(std::endian::native == std::endian::little, "ccl's wire formats are little-endian");

/// Without padding, so that no uninitialised byte is ever sent.
template <class T>
concept WireValue = std::has_unique_object_representations_v<T> && !std::is_same_v<T, bool>;

inline ByteView bytes_of(std::string_view words) { return std::as_bytes(std::span{words}); }

class Encoder {
 public:
  template <WireValue T>
  Encoder& value(const T& item) {
    return raw(std::as_bytes(std::span{&item, 1}));
  }
  Encoder& bytes(ByteView item) { return value(static_cast<std::uint32_t>(item.size())).raw(item); }
  Encoder& string(std::string_view item) { return bytes(bytes_of(item)); }
  Encoder& error(const Error& item) {
    return value(item.code()).value(item.culprit().value_or(-1)).string(item.what());
  }

  [[gnu::noinline]] Encoder& raw(ByteView item) {
    out_.insert(out_.end(), item.begin(), item.end());
    return *this;
  }

  [[nodiscard]] Bytes take() { return std::move(out_); }

 private:
  Bytes out_;
};

/// Reads what Encoder wrote. Past the end it yields zeros and `ok()` turns false, so a parser
/// checks once, when it is done.
class Decoder {
 public:
  explicit Decoder(ByteView input) : rest_{input} {}

  template <WireValue T>
  T value() {
    T item{};
    const ByteView source = raw(sizeof item);
    if (!source.empty()) std::memcpy(&item, source.data(), sizeof item);
    return item;
  }
  ByteView bytes() { return raw(value<std::uint32_t>()); }
  std::string string() {
    const ByteView source = bytes();
    return {reinterpret_cast<const char*>(source.data()), source.size()};
  }
  Error error() {
    const auto code = value<Errc>();
    const int culprit = value<int>();
    if (code < Errc::invalid_argument || code > Errc::system) ok_ = false;
    return {ok_ ? code : Errc::system, string(),
            culprit < 0 ? std::nullopt : std::optional{culprit}};
  }

  ByteView raw(std::size_t size) {
    if (size > rest_.size()) ok_ = false;
    if (!ok_) return {};
    return std::exchange(rest_, rest_.subspan(size)).first(size);
  }

  ByteView rest() { return raw(rest_.size()); }

  /// For a value that was read whole, but is not allowed.
  void reject() { ok_ = false; }

  [[nodiscard]] bool ok() const { return ok_; }
  [[nodiscard]] bool finished() const { return ok_ && rest_.empty(); }

 private:
  ByteView rest_;
  bool ok_ = true;
};

}  // namespace ccl::inline v1::detail
