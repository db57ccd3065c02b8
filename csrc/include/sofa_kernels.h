/* The C99 interface of libsofa_kernels. */
#ifndef SOFA_KERNELS_H
#define SOFA_KERNELS_H

#include "sofa_kernels/attention.h"
#include "sofa_kernels/base.h"
#include "sofa_kernels/vdd.h"

#endif
