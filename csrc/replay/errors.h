// The exceptions of the replay code. Bad arguments are std::invalid_argument.
#pragma once

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

namespace fastrl::replay {

template <typename... Parts>
std::string Sentence(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(Parts... parts) {
  throw std::invalid_argument(Sentence(parts...));
}

// A std::bad_alloc that says what did not fit.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

}  // namespace fastrl::replay
