#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../util/text.hpp"

namespace ccl::inline v1::detail {

struct XmlAttribute {
  std::string name;
  std::string value;
};

/// An element with its attributes and children. Topology files have no other content.
struct XmlElement {
  std::string name;
  std::vector<XmlAttribute> attributes{};
  std::vector<XmlElement> children{};
  /// 0 unless it was read from a file.
  int line = 0;

  /// Empty if there is none.
  [[nodiscard]] std::string_view operator[](std::string_view key) const {
    for (const XmlAttribute& attribute : attributes) {
      if (attribute.name == key) return attribute.value;
    }
    return {};
  }

  [[gnu::noinline]] XmlElement& set(std::string_view key, std::string_view value) {
    for (XmlAttribute& attribute : attributes) {
      if (attribute.name != key) continue;
      attribute.value = value;
      return *this;
    }
    attributes.push_back({std::string{key}, std::string{value}});
    return *this;
  }

  /// Sets an attribute unless it has a value.
  XmlElement& offer(std::string_view key, std::string_view value) {
    return (*this)[key].empty() && !value.empty() ? set(key, value) : *this;
  }

  [[gnu::noinline]] XmlElement& add(std::string_view child_name) {
    children.push_back({std::string{child_name}});
    return children.back();
  }

  [[nodiscard]] const XmlElement* child(std::string_view child_name) const {
    for (const XmlElement& candidate : children) {
      if (candidate.name == child_name) return &candidate;
    }
    return nullptr;
  }
};

/// Fit for an attribute's value, or for text.
[[gnu::cold]] inline std::string escape_xml(std::string_view words) {
  std::string out;
  for (const char letter : words) {
    const int code = static_cast<unsigned char>(letter);
    if (letter == '<' || letter == '>') {
      out += letter == '<' ? "&lt;" : "&gt;";
    } else if (letter == '"' || letter == '&') {
      out += letter == '"' ? "&quot;" : "&amp;";
    } else {
      // XML has no way to write most control characters.
      out += code < ' ' ? ' ' : letter;
    }
  }
  return out;
}

[[gnu::cold]] inline std::string write_xml(const XmlElement& element, std::size_t depth = 0) {
  const std::string indent(2 * depth, ' ');
  std::string out = text("{}<{}", indent, element.name);
  for (const XmlAttribute& attribute : element.attributes) {
    out += text(" {}=\"{}\"", attribute.name, escape_xml(attribute.value));
  }
  if (element.children.empty()) return out + "/>\n";
  out += ">\n";
  for (const XmlElement& child : element.children) out += write_xml(child, depth + 1);
  return text("{}{}</{}>\n", out, indent, element.name);
}

}  // namespace ccl::inline v1::detail
