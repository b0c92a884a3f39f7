// No exception leaves the shim. A function that can fail returns null, or else a message that stays
// valid until the thread's next call.

#pragma once

#include <exception>
#include <string>

template <typename Body>
const char* guarded(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
