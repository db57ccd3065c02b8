// Errors are exceptions inside the library, and become a status and a message at its boundary.
#pragma once

#include "sofa_kernels/base.h"

namespace sofa {

// Throws an error with a printf-style message, for `guarded` to catch.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(sofa_status status, const char* format, ...);

// Inside a catch block: records the exception for sofa_last_error, and returns its status.
sofa_status record_current_exception() noexcept;

// The body of every C entry point runs inside this.
template <class Body>
sofa_status guarded(Body&& body) noexcept {
  try {
    body();
    return SOFA_OK;
  } catch (...) {
    return record_current_exception();
  }
}

}  // namespace sofa

#define SOFA_REQUIRE(condition, ...) ((condition) ? (void)0 : ::sofa::fail(SOFA_INVALID_ARGUMENT, __VA_ARGS__))
