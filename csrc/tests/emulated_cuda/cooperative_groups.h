#pragma once

#include "scheduler.h"

namespace cooperative_groups {

struct Group {
  void (*sync)();
};

inline Group this_cluster() { return {emulated::sync_cluster}; }
inline Group this_grid() { return {emulated::sync_grid}; }

}  // namespace cooperative_groups
