/* The C99 interface of libsofa_kernels. */
#ifndef SOFA_KERNELS_H
#define SOFA_KERNELS_H

#include "sofa_kernels/base.h"

#endif
