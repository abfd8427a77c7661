#pragma once

#include "../os/file.hpp"
#include "../settings/encoding.hpp"
#include "machine_builder.hpp"

namespace ccl::inline v1::detail {

/// Parses a topology file. It keeps the elements that ccl knows, and skips all others together with
/// their content.
class XmlReader {
 public:
  static constexpr std::size_t max_file_bytes = std::size_t{16} << 20;
  static constexpr int max_depth = 64;
  static constexpr int max_elements = 16384;
  static constexpr std::size_t max_attributes = 64;

  /// `path` is only for messages.
  [[gnu::cold]] static Result<XmlElement> read(std::string_view contents, std::string_view path) {
    XmlReader reader{contents, path};
    XmlElement root;
    if (contents.size() > max_file_bytes) {
      reader.advance(max_file_bytes);
      reader.fail("a topology file may have at most 16 MiB");
    } else {
      const Result<std::string> decoded = to_utf8(contents, path);
      if (!decoded) return decoded.error();
      reader.rest_ = *decoded;
      reader.read_document(root);
    }
    if (reader.error_) return *reader.error_;
    return root;
  }

 private:
  XmlReader(std::string_view contents, std::string_view path) : rest_{contents}, path_{path} {}

  void read_document(XmlElement& root) {
    skip_to_tag(true);
    if (rest_.empty()) return fail("there is no <system> element");
    read_element(root, 1, true);
    if (!error_ && root.name != "system") {
      line_ = root.line;
      return fail("the outermost element is {}, not <system>", excerpt(root.name));
    }
    skip_to_tag(true);
    if (!rest_.empty()) fail("there is more after </system>");
  }

  static bool is_known(std::string_view name) {
    for (const char* known :
         {"cpu", "pci", "gpu", "nvlink", "xgmi", "c2c", "nop2p", "nic", "net", "pcilink"}) {
      if (name == known) return true;
    }
    return false;
  }

  /// The input must be at the element's `<`.
  void read_element(XmlElement& element, int depth, bool keep) {
    if (depth > max_depth) return fail("elements are nested over {} deep", max_depth);
    element.line = line_;
    advance(1);
    element.name = take_name();
    keep = keep && (depth == 1 || is_known(element.name));
    if (keep && ++elements_ > max_elements) return fail("there are over {} elements", max_elements);
    if (!read_attributes(element, keep)) return;
    while (skip_to_tag(false), !error_ && !consume("</")) {
      if (rest_.empty()) return fail_unclosed(element);
      XmlElement child;
      read_element(child, depth + 1, keep);
      if (keep && is_known(child.name)) element.children.push_back(std::move(child));
    }
    const std::string_view closing = take_name();
    skip_blanks();
    if (closing != element.name || !consume(">")) fail_unclosed(element);
  }

  /// Returns whether the element has content.
  bool read_attributes(XmlElement& element, bool keep) {
    while (skip_blanks(), !error_ && !consume("/>")) {
      if (consume(">")) return true;
      const std::string_view name = take_name();
      skip_blanks();
      const bool assigned = consume("=");
      skip_blanks();
      if (!assigned || (!rest_.starts_with('"') && !rest_.starts_with('\''))) {
        fail("expected a value in quotes after {}", excerpt(name));
        break;
      }
      const std::string_view value = take_until(advance(1), "a value");
      if (!keep) continue;
      if (element.attributes.size() == max_attributes)
        fail("an element has over {} attributes", max_attributes);
      element.set_default(name, trimmed(unescape(value)));
    }
    return false;
  }

  /// Skips comments and declarations, and inside an element also text.
  void skip_to_tag(bool outside_root) {
    while (skip_blanks(), !rest_.empty()) {
      if (consume("<!--")) {
        take_until("-->", "a comment");
      } else if (consume("<![CDATA[")) {
        take_until("]]>", "a CDATA section");
      } else if (consume("<?")) {
        take_until("?>", "a declaration");
      } else if (consume("<!")) {
        advance(rest_.find_first_of("[>"));
        if (consume("[")) take_until("]", "a declaration");
        take_until(">", "a declaration");
      } else if (rest_.starts_with('<')) {
        return;
      } else if (outside_root) {
        fail_expected("XML");
      } else {
        advance(rest_.find('<'));
      }
    }
  }

  /// Resolves character references. An `&` that starts none is kept, since NCCL writes values
  /// unescaped.
  static std::string unescape(std::string_view value) {
    std::string out;
    while (!value.empty()) {
      const std::size_t end = value.starts_with('&') ? value.substr(0, 10).find(';') : value.npos;
      const unsigned reference = end == value.npos ? 0 : decode_reference(value.substr(1, end - 1));
      const std::size_t length = reference != 0 ? end + 1 : utf8_length(value);
      if (reference == 0 && length > 1) {
        out += value.substr(0, length);
      } else {
        // A stray byte is read as Latin-1, and a character that XML forbids becomes a space.
        const unsigned code = reference != 0 ? reference : static_cast<unsigned char>(value[0]);
        append_utf8(out, code < ' ' || (code >= 0xd800 && code < 0xe000) ? ' ' : code);
      }
      value.remove_prefix(length);
    }
    return out;
  }

  static void append_utf8(std::string& out, unsigned code) {
    unsigned trailing = code < 0x80 ? 0 : (code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3));
    out += static_cast<char>((trailing == 0 ? 0 : 0xFF80U >> trailing) | code >> 6 * trailing);
    while (trailing-- > 0) out += static_cast<char>(0x80U | (code >> 6 * trailing & 0x3FU));
  }

  /// Returns the length of the first UTF-8 character, or 1 if it is not valid.
  static std::size_t utf8_length(std::string_view input) {
    const auto lead = static_cast<unsigned char>(input.front());
    const std::size_t length =
        lead < 0xc2 || lead > 0xf4 ? 1 : (lead < 0xe0 ? 2 : (lead < 0xf0 ? 3 : 4));
    for (std::size_t i = 1; i < length; ++i) {
      if (i == input.size() || (input[i] & 0xc0) != 0x80) return 1;
    }
    return length;
  }

  /// Returns the code point of a reference such as `amp` or `#x41`, or 0.
  static unsigned decode_reference(std::string_view reference) {
    if (reference == "lt" || reference == "gt") return reference == "lt" ? '<' : '>';
    if (reference == "quot" || reference == "apos") return reference == "quot" ? '"' : '\'';
    if (reference == "amp") return '&';
    if (!reference.starts_with('#')) return 0;
    const bool hexadecimal = reference.starts_with("#x");
    const auto code = parse_digits(reference.substr(hexadecimal ? 2 : 1), hexadecimal ? 16 : 10);
    return code && *code <= 0x10ffff ? static_cast<unsigned>(*code) : 0;
  }

  std::string_view take_name() {
    std::size_t end = 0;
    const auto is_in_name = [](char c) {
      const char lower = static_cast<char>(c | 0x20);
      return (lower >= 'a' && lower <= 'z') || (c >= '0' && c <= '9') || (c & 0x80) != 0 ||
             std::string_view{"_-.:"}.find(c) != std::string_view::npos;
    };
    while (end < rest_.size() && is_in_name(rest_[end])) ++end;
    if (end == 0) fail_expected("a name");
    return advance(end);
  }

  std::string_view take_until(std::string_view end, const char* what) {
    const std::size_t length = rest_.find(end);
    if (length == rest_.npos)
      fail("{} that starts here does not end; is the file cut short?", what);
    const std::string_view taken = advance(length);
    advance(end.size());
    return taken;
  }

  bool consume(std::string_view input) {
    return rest_.starts_with(input) && !advance(input.size()).empty();
  }

  void skip_blanks() {
    std::size_t end = 0;
    while (end < rest_.size() && is_blank(rest_[end])) ++end;
    advance(end);
  }

  [[gnu::noinline]] std::string_view advance(std::size_t length) noexcept {
    const std::string_view passed = rest_.substr(0, length);
    for (const char c : passed) {
      if (c == '\r' || (c == '\n' && previous_ != '\r')) ++line_;
      previous_ = c;
    }
    rest_.remove_prefix(passed.size());
    return passed;
  }

  void fail_unclosed(const XmlElement& element) {
    fail("the element {} of line {} is not closed", excerpt(element.name), element.line);
  }

  void fail_expected(const char* what) {
    fail("expected {}, but found {}", what, excerpt(rest_.substr(0, 16)));
  }

  /// Records the first error, and ends the input so that all loops stop.
  template <class... Args>
  void fail(Format<Args...> format, const Args&... args) {
    record_error(text(format, args...));
  }

  [[gnu::noinline]] void record_error(std::string_view problem) {
    const char* const cause = rest_.empty() && elements_ != 0 ? "the file is cut short: " : "";
    if (!error_) error_ = invalid_argument("{}:{}: {}{}", path_, line_, cause, problem);
    rest_ = {};
  }

  std::string_view rest_;
  std::string_view path_;
  int line_ = 1;
  char previous_ = 0;
  int elements_ = 0;
  MaybeError error_;
};

/// Reads a file, and checks that it describes a machine.
[[gnu::cold]] inline Result<XmlElement> read_topology_file(
    const std::string& path, std::chrono::milliseconds timeout = default_timeout) {
  std::string contents;
  if (const int cause =
          read_file(path, XmlReader::max_file_bytes + 1, contents, deadline_after(timeout))) {
    const Error error = file_error(cause, text("cannot read the topology file {}", path));
    return invalid_argument("{}", error.what());
  }
  Result<XmlElement> system = XmlReader::read(contents, path);
  if (!system) return system;
  if (const Result<Machine> machine = MachineBuilder::build(*system, path); !machine)
    return machine.error();
  return system;
}

}  // namespace ccl::inline v1::detail
