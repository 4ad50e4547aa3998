// Errors for bad input. invalid_argument reaches users as ValueError, out_of_range as IndexError.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace paddle_ops {

template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  std::ostringstream message;
  // Not every torch keeps this type, so paddle_ops/_core/library.py knows it by these words.
  if constexpr (std::is_same_v<Error, std::invalid_argument>) message << "invalid argument: ";
  (message << ... << parts);
  throw Error(message.str());
}

// The same file knows this by its first words, and raises torch.OutOfMemoryError.
[[noreturn]] inline void fail_allocation(int64_t bytes) {
  fail<std::runtime_error>("out of memory: paddle_ops could not allocate ", bytes, " bytes");
}

template <class... Parts>
void require(bool condition, Parts... parts) {
  if (!condition) fail(parts...);
}

[[noreturn]] inline void fail_index(std::string_view name, int64_t position, int64_t value,
                                    int64_t limit) {
  fail<std::out_of_range>(name, "[", position, "] is ", value, ", expected a value in [0, ", limit,
                          ")");
}

// Explains why Segments::is_valid_at(position) does not hold.
[[noreturn]] inline void fail_offset(std::string_view name, int64_t position, int64_t value,
                                     int64_t previous, int64_t entries) {
  const auto expected = [&](auto... what) {
    fail(name, "[", position, "] is ", value, ", expected ", what...);
  };
  if (position == 0 && value != 0) expected("0");
  if (position > 0 && value < previous) expected("at least the entry before it, ", previous);
  expected(value > entries ? "at most " : "the last entry to be ", entries,
           ", the number of items being cut into segments");
  __builtin_unreachable();
}

}  // namespace paddle_ops
