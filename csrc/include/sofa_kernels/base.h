/* Version, status codes, element types and the CPU level.
 *
 * Every function may be called from several threads at once. None exits, throws or allocates GPU memory. */
#ifndef SOFA_KERNELS_BASE_H
#define SOFA_KERNELS_BASE_H

#include <stddef.h>
#include <stdint.h>

#define SOFA_VERSION "0.1.0"

#ifdef __cplusplus
#define SOFA_API extern "C" __attribute__((visibility("default")))
#else
#define SOFA_API __attribute__((visibility("default")))
#endif

typedef int32_t sofa_status;
enum {
  SOFA_OK = 0,
  SOFA_INVALID_ARGUMENT = 1,
  SOFA_UNSUPPORTED = 2, /* valid, but not on this build or this machine */
  SOFA_OUT_OF_MEMORY = 3,
  SOFA_CUDA_ERROR = 4,
  SOFA_INTERNAL_ERROR = 5
};

typedef int32_t sofa_dtype;
enum { SOFA_FLOAT32 = 0, SOFA_FLOAT16 = 1, SOFA_BFLOAT16 = 2 };

/* The SOFA_VERSION that the library was built with. */
SOFA_API const char *sofa_version(void);

/* A fixed description of a status. */
SOFA_API const char *sofa_status_message(sofa_status status);

/* Why this thread's latest failed call failed, naming the argument and its value. */
SOFA_API const char *sofa_last_error(void);

/* The instruction set that CPU kernels use: "generic", "avx2", "avx512" or "avx512_bf16". */
SOFA_API const char *sofa_cpu_level(void);

/* Makes the whole process use another level that this CPU has. NULL restores the best. */
SOFA_API sofa_status sofa_set_cpu_level(const char *level);

#endif
