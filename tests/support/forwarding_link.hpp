#pragma once

#include <ccl/link.hpp>
#include <memory>
#include <utility>

namespace ccl::testing {

/// Passes every call on to another link. A test overrides the one that it observes or disturbs.
class ForwardingLink : public Link {
 public:
  explicit ForwardingLink(std::unique_ptr<Link> link) : link_{std::move(link)} {}

  std::byte* reserve(std::size_t bytes) override { return link_->reserve(bytes); }
  bool post(const Envelope& envelope, const std::byte* payload) override {
    return link_->post(envelope, payload);
  }
  Message poll() override { return link_->poll(); }
  void release() override { link_->release(); }
  bool flush() override { return link_->flush(); }
  Wakeup arm(Need need) override { return link_->arm(need); }
  void disarm() override { link_->disarm(); }

 private:
  std::unique_ptr<Link> link_;
};

}  // namespace ccl::testing
