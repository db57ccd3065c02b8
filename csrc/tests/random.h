// Seeded choices for the fuzz programs.
#pragma once

#include <random>

struct Random : std::mt19937 {
  using std::mt19937::mt19937;

  int between(int lowest, int highest) { return lowest + (*this)() % (highest - lowest + 1); }
  bool one_in(int n) { return between(1, n) == 1; }

  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[between(0, options.size() - 1)];
  }
};
