#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "../../bytes.hpp"
#include "../../error.hpp"

namespace ccl::inline v1::detail {

static_assert(std::endian::native == std::endian::little, "ccl's wire formats are little-endian");

/// A type that can be sent as it is. It has no padding, so no uninitialised byte is ever sent.
template <class T>
concept WireValue = std::has_unique_object_representations_v<T> && !std::is_same_v<T, bool>;

inline ByteView bytes_of(std::string_view chars) { return std::as_bytes(std::span{chars}); }

/// Serialises a message. Byte strings and text are preceded by their length.
class Encoder {
 public:
  template <WireValue T>
  Encoder& value(const T& field) {
    return raw({reinterpret_cast<const std::byte*>(&field), sizeof field});
  }
  Encoder& bytes(ByteView field) {
    return value(static_cast<std::uint32_t>(field.size())).raw(field);
  }
  Encoder& string(std::string_view field) { return bytes(bytes_of(field)); }
  Encoder& error(const Error& field) {
    return value(field.code()).value(field.culprit().value_or(-1)).string(field.what());
  }

  [[gnu::noinline]] Encoder& raw(ByteView field) {
    out_.insert(out_.end(), field.begin(), field.end());
    return *this;
  }

  [[nodiscard]] Bytes take() { return std::move(out_); }

 private:
  Bytes out_;
};

/// Reads what an Encoder wrote. Past the end it returns zeros and `ok()` becomes false, so a parser
/// needs to check only once, at its end.
class Decoder {
 public:
  explicit Decoder(ByteView input) : rest_{input} {}

  template <WireValue T>
  T value() {
    T field{};
    const ByteView source = raw(sizeof field);
    if (!source.empty()) std::memcpy(&field, source.data(), sizeof field);
    return field;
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

  /// Marks the message as invalid, for a value that is out of range.
  void reject() { ok_ = false; }

  [[nodiscard]] bool ok() const { return ok_; }
  [[nodiscard]] bool finished() const { return ok_ && rest_.empty(); }

 private:
  ByteView rest_;
  bool ok_ = true;
};

}  // namespace ccl::inline v1::detail
