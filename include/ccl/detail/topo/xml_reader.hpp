#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "../../result.hpp"
#include "../settings/encoding.hpp"
#include "../util/words.hpp"
#include "xml.hpp"

namespace ccl::inline v1::detail {

/// Reads the elements of a topology file, and skips all others with whatever they hold.
class XmlReader {
 public:
  static constexpr std::size_t largest_file = std::size_t{16} << 20;
  static constexpr int deepest = 64;
  static constexpr int max_elements = 16384;
  static constexpr std::size_t max_attributes = 64;

  /// `path` is for messages only.
  [[gnu::cold]] static Result<XmlElement> read(std::string_view contents, std::string_view path) {
    if (contents.size() > largest_file) {
      XmlReader reader{contents, path};
      reader.advance(largest_file);
      reader.fail("a topology file may have at most 16 MiB");
      return *reader.error_;
    }
    const std::string decoded = to_utf8(contents);
    XmlReader reader{decoded, path};
    XmlElement root;
    reader.read_document(root);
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
      return fail(text("the outermost element is {}, not <system>", excerpt(root.name)));
    }
    skip_to_tag(true);
    if (!rest_.empty()) fail("there is more after </system>");
  }

  static bool is_known(std::string_view name) {
    for (const char* known :
         {"cpu", "pci", "gpu", "nvlink", "c2c", "nop2p", "nic", "net", "pcilink"}) {
      if (name == known) return true;
    }
    return false;
  }

  /// At its `<`.
  void read_element(XmlElement& element, int depth, bool wanted) {
    if (depth > deepest) return fail(text("elements are nested over {} deep", deepest));
    element.line = line_;
    advance(1);
    element.name = take_name();
    wanted = wanted && (depth == 1 || is_known(element.name));
    if (wanted && ++elements_ > max_elements) {
      return fail(text("there are over {} elements", max_elements));
    }
    if (!read_attributes(element, wanted)) return;
    while (skip_to_tag(false), !error_ && !take("</")) {
      if (rest_.empty()) return fail_unclosed(element);
      XmlElement child;
      read_element(child, depth + 1, wanted);
      if (wanted && is_known(child.name)) element.children.push_back(std::move(child));
    }
    const std::string_view closing = take_name();
    skip_blanks();
    if (closing != element.name || !take(">")) fail_unclosed(element);
  }

  /// Returns whether the element has content.
  bool read_attributes(XmlElement& element, bool wanted) {
    while (skip_blanks(), !error_ && !take("/>")) {
      if (take(">")) return true;
      const std::string_view name = take_name();
      skip_blanks();
      const bool assigned = take("=");
      skip_blanks();
      if (!assigned || (!rest_.starts_with('"') && !rest_.starts_with('\''))) {
        fail(text("expected a value in quotes after {}", excerpt(name)));
        break;
      }
      const std::string_view value = take_until(advance(1), "a value");
      if (!wanted) continue;
      if (element.attributes.size() == max_attributes) {
        fail(text("an element has over {} attributes", max_attributes));
      }
      element.offer(name, trimmed(unescape(value)));
    }
    return false;
  }

  /// Passes over comments, declarations and, inside an element, text.
  void skip_to_tag(bool outside) {
    while (skip_blanks(), !rest_.empty()) {
      if (take("<!--")) {
        take_until("-->", "a comment");
      } else if (take("<![CDATA[")) {
        take_until("]]>", "a CDATA section");
      } else if (take("<?")) {
        take_until("?>", "a declaration");
      } else if (take("<!")) {
        advance(rest_.find_first_of("[>"));
        if (take("[")) take_until("]", "a declaration");
        take_until(">", "a declaration");
      } else if (rest_.starts_with('<')) {
        return;
      } else if (outside) {
        fail(text("expected XML, but found {}", excerpt(rest_.substr(0, 16))));
      } else {
        advance(rest_.find('<'));
      }
    }
  }

  /// An `&` that starts no reference stays as it is, since NCCL writes values unescaped.
  static std::string unescape(std::string_view value) {
    std::string out;
    while (!value.empty()) {
      const std::size_t end = value.starts_with('&') ? value.substr(0, 10).find(';') : value.npos;
      const unsigned code = end == value.npos ? 0 : code_of(value.substr(1, end - 1));
      const std::size_t length = code != 0 ? end + 1 : utf8_length(value);
      if (code == 0 && length > 1) {
        out += value.substr(0, length);
      } else {
        // A stray byte is taken for Latin-1, and what XML cannot hold becomes a space.
        const unsigned letter = code != 0 ? code : static_cast<unsigned char>(value.front());
        append_utf8(out, letter < ' ' || (letter >= 0xd800 && letter < 0xe000) ? ' ' : letter);
      }
      value.remove_prefix(length);
    }
    return out;
  }

  /// Of the first character, or 1 if that is not valid.
  static std::size_t utf8_length(std::string_view words) {
    const auto lead = static_cast<unsigned char>(words.front());
    const std::size_t length =
        lead < 0xc2 || lead > 0xf4 ? 1 : (lead < 0xe0 ? 2 : (lead < 0xf0 ? 3 : 4));
    for (std::size_t i = 1; i < length; ++i) {
      if (i == words.size() || (words[i] & 0xc0) != 0x80) return 1;
    }
    return length;
  }

  static unsigned code_of(std::string_view reference) {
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
    const auto is_in_name = [](char letter) {
      const char lower = static_cast<char>(letter | 0x20);
      return (lower >= 'a' && lower <= 'z') || is_digit(letter) || (letter & 0x80) != 0 ||
             std::string_view{"_-.:"}.find(letter) != std::string_view::npos;
    };
    while (end < rest_.size() && is_in_name(rest_[end])) ++end;
    if (end == 0) fail(text("expected a name, but found {}", excerpt(rest_.substr(0, 16))));
    return advance(end);
  }

  std::string_view take_until(std::string_view end, const char* what) {
    const std::size_t length = rest_.find(end);
    if (length == rest_.npos) {
      fail(text("{} that starts here does not end; is the file cut short?", what));
    }
    const std::string_view taken = advance(length);
    advance(end.size());
    return taken;
  }

  bool take(std::string_view words) {
    return rest_.starts_with(words) && !advance(words.size()).empty();
  }

  void skip_blanks() {
    std::size_t end = 0;
    while (end < rest_.size() && is_blank(rest_[end])) ++end;
    advance(end);
  }

  [[gnu::noinline]] std::string_view advance(std::size_t length) {
    const std::string_view passed = rest_.substr(0, length);
    for (const char letter : passed) {
      if (letter == '\r' || (letter == '\n' && previous_ != '\r')) ++line_;
      previous_ = letter;
    }
    rest_.remove_prefix(passed.size());
    return passed;
  }

  void fail_unclosed(const XmlElement& element) {
    fail(text("the element {} of line {} is not closed", excerpt(element.name), element.line));
  }

  /// Keeps the first error, and leaves nothing more to read.
  [[gnu::noinline]] void fail(std::string_view problem) {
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

}  // namespace ccl::inline v1::detail
