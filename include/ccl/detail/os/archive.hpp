#pragma once

#include <list>

#include "../../result.hpp"
#include "socket_address.hpp"

namespace ccl::inline v1::detail {

[[gnu::noinline]] inline Bytes copy_bytes(ByteView bytes) { return {bytes.begin(), bytes.end()}; }

/// Writes or reads the fields of a message, so that one function describes both directions:
///
///   void serialize(Archive& archive) { archive(rank, name); archive.require(rank >= 0); }
///
/// Writing changes no field. Reading expects default-constructed fields.
class Archive {
 public:
  explicit Archive(Encoder& out) : out_{&out} {}
  explicit Archive(Decoder& in) : in_{&in} {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (field(fields), ...);
  }

  [[nodiscard]] bool is_reading() const { return in_ != nullptr; }

  /// Rejects the message that is being read unless it is `valid`.
  void require(bool valid) {
    if (!valid && is_reading()) in_->reject();
  }

 private:
  template <class T>
  void field(T& value) {
    if constexpr (requires { value.serialize(*this); }) {
      value.serialize(*this);
    } else {
      static_assert(WireValue<T>);
      raw(&value, sizeof value);
    }
  }
  template <class T>
  void field(std::vector<T>& items) {
    sequence(items);
  }
  template <class T>
  void field(std::list<T>& items) {
    sequence(items);
  }
  template <class T>
  void field(std::optional<T>& value) {
    if (flag(value.has_value())) field(is_reading() ? value.emplace() : *value);
  }
  void field(bool& value) {
    const bool set = flag(value);
    if (is_reading()) value = set;
  }
  [[gnu::noinline]] void field(std::string& value) {
    is_reading() ? void(value = in_->string()) : void(out_->string(value));
  }
  [[gnu::noinline]] void field(Bytes& value) {
    is_reading() ? void(value = copy_bytes(in_->bytes())) : void(out_->bytes(value));
  }
  void field(SocketAddress& value) {
    is_reading() ? void(value = SocketAddress::decode(*in_)) : value.encode(*out_);
  }
  [[gnu::cold]] void field(MaybeError& value) {
    if (!flag(value.has_value())) return;
    if (!is_reading()) return void(out_->error(*value).value(value->culprit_in_job().value_or(-1)));
    const Error error = in_->error();
    const int job_rank = in_->value<int>();
    value.emplace(error.code(), error.what(), error.culprit(),
                  job_rank < 0 ? std::nullopt : std::optional{job_rank});
  }

  /// The sequence grows as its items are read, so a corrupt count cannot exhaust memory. Only lists
  /// with an entry for each rank may be long, which bounds the work that one message can cause.
  template <class Items>
  [[gnu::cold]] void sequence(Items& items) {
    auto count = static_cast<std::uint32_t>(items.size());
    field(count);
    using Item = typename Items::value_type;
    require(count <= UINT8_MAX || std::is_same_v<Item, int> || std::is_same_v<Item, Bytes>);
    if (is_reading()) {
      for (; count > 0 && in_->ok(); --count) field(items.emplace_back());
    } else {
      for (auto& one : items) field(one);
    }
  }

  /// Writes `value` and returns it, or returns the flag that is read.
  bool flag(bool value) {
    std::uint8_t byte = value ? 1 : 0;
    field(byte);
    return byte != 0;
  }

  [[gnu::noinline]] void raw(void* data, std::size_t size) {
    if (!is_reading()) return void(out_->raw({static_cast<const std::byte*>(data), size}));
    const ByteView source = in_->raw(size);
    if (!source.empty()) std::memcpy(data, source.data(), size);
  }

  Encoder* out_ = nullptr;
  Decoder* in_ = nullptr;
};

template <class... Fields>
[[gnu::cold]] Bytes pack(const Fields&... fields) {
  Encoder out;
  Archive{out}(const_cast<Fields&>(fields)...);
  return out.take();
}

/// Returns whether the fields were valid and were all that was left of the message.
template <class... Fields>
bool unpack(Decoder& in, Fields&... fields) {
  Archive{in}(fields...);
  return in.finished();
}

}  // namespace ccl::inline v1::detail
