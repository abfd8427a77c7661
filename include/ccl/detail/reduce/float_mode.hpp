#pragma once

#include <cstdint>

namespace ccl::inline v1::detail {

/// While it lives, this thread rounds to nearest and keeps subnormals. A program may have changed
/// that on some ranks, if only by loading a library built with -ffast-math, and their results
/// would then differ from the others'.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_{read()} {
    if ((saved_ & deviations) != 0) write(saved_ & ~deviations);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if ((saved_ & deviations) != 0) write(saved_);
  }

 private:
  // The memory clobbers keep loads and stores, and so the arithmetic between them, in the scope.
#if defined(__x86_64__)
  using Word = std::uint32_t;
  /// MXCSR's flush to zero, rounding control and denormals are zero.
  static constexpr Word deviations = 0xe040;

  static Word read() {
    Word word = 0;
    asm volatile("stmxcsr %0" : "=m"(word));
    return word;
  }
  static void write(Word word) { asm volatile("ldmxcsr %0" : : "m"(word) : "memory"); }
#elif defined(__aarch64__)
  using Word = std::uint64_t;
  /// FPCR's alternative half precision, default NaN, flush to zero and rounding mode.
  static constexpr Word deviations = 0x7c00000;

  static Word read() {
    Word word = 0;
    asm volatile("mrs %0, fpcr" : "=r"(word));
    return word;
  }
  static void write(Word word) { asm volatile("msr fpcr, %0" : : "r"(word) : "memory"); }
#else
  using Word = unsigned;
  static constexpr Word deviations = 0;

  static Word read() { return 0; }
  static void write(Word /*word*/) {}
#endif

  Word saved_;
};

}  // namespace ccl::inline v1::detail
