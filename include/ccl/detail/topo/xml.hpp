#pragma once

#include <array>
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
  /// The line is 0 unless the element was read from a file.
  int line = 0;

  /// Returns the value of an attribute, or an empty string.
  [[nodiscard]] std::string_view operator[](std::string_view key) const {
    for (const XmlAttribute& attribute : attributes) {
      if (attribute.name == key) return attribute.value;
    }
    return {};
  }

  [[gnu::noinline]] XmlElement& set(std::string_view key, std::string_view value) {
    std::size_t index = 0;
    while (index < attributes.size() && attributes[index].name != key) ++index;
    if (index == attributes.size()) attributes.push_back({std::string{key}, {}});
    attributes[index].value = value;
    return *this;
  }
  XmlElement& set(std::string_view key, std::int64_t value) { return set(key, text("{}", value)); }

  /// Sets an attribute unless it already has a value.
  XmlElement& set_default(std::string_view key, std::string_view value) {
    return (*this)[key].empty() && !value.empty() ? set(key, value) : *this;
  }
  XmlElement& set_default(std::string_view key, std::int64_t value) {
    return set_default(key, text("{}", value));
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

/// Escapes text for an attribute's value or an element's content.
[[gnu::cold]] inline std::string escape_xml(std::string_view raw) {
  std::string out;
  for (const char c : raw) {
    if (const std::size_t special = std::string_view{"<>\"&"}.find(c); special != raw.npos) {
      out += std::array{"&lt;", "&gt;", "&quot;", "&amp;"}[special];
    } else {
      // XML has no way to write most control characters.
      out += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return out;
}

[[gnu::cold]] inline std::string write_xml(const XmlElement& element, std::size_t depth = 0) {
  const std::string indent(2 * depth, ' ');
  std::string out = text("{}<{}", indent, element.name);
  for (const XmlAttribute& attribute : element.attributes)
    out += text(" {}=\"{}\"", attribute.name, escape_xml(attribute.value));
  out += element.children.empty() ? "/>\n" : ">\n";
  for (const XmlElement& child : element.children) out += write_xml(child, depth + 1);
  if (!element.children.empty()) out += text("{}</{}>\n", indent, element.name);
  return out;
}

}  // namespace ccl::inline v1::detail
