#include "common/status.h"

#include <cstdarg>
#include <cstdio>
#include <exception>
#include <new>

namespace sofa {
namespace {

struct Error {
  sofa_status status;
  char message[320];
};

thread_local Error last_error;

void record(sofa_status status, const char* message) {
  last_error.status = status;
  std::snprintf(last_error.message, sizeof last_error.message, "%s", message);
}

}  // namespace

void fail(sofa_status status, const char* format, ...) {
  Error error{status, {}};
  va_list values;
  va_start(values, format);
  std::vsnprintf(error.message, sizeof error.message, format, values);
  va_end(values);
  throw error;
}

sofa_status record_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    last_error = error;
  } catch (const std::bad_alloc&) {
    record(SOFA_OUT_OF_MEMORY, sofa_status_message(SOFA_OUT_OF_MEMORY));
  } catch (const std::exception& error) {
    record(SOFA_INTERNAL_ERROR, error.what());
  } catch (...) {
    record(SOFA_INTERNAL_ERROR, sofa_status_message(SOFA_INTERNAL_ERROR));
  }
  return last_error.status;
}

}  // namespace sofa

const char* sofa_version(void) { return SOFA_VERSION; }

const char* sofa_last_error(void) { return sofa::last_error.message; }

const char* sofa_status_message(sofa_status status) {
  switch (status) {
    case SOFA_OK: return "success";
    case SOFA_INVALID_ARGUMENT: return "invalid argument";
    case SOFA_UNSUPPORTED: return "not supported by this build or machine";
    case SOFA_OUT_OF_MEMORY: return "out of host memory";
    case SOFA_CUDA_ERROR: return "CUDA error";
    case SOFA_INTERNAL_ERROR: return "internal error";
    default: return "unknown status";
  }
}
