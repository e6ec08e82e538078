// What the kernels of speculation work on. kernels/step/drafts.py explains the fields.
#pragma once

#include "common/ranking.cuh"

constexpr int kNodes = kWarpSize, kFollowers = 8;

// A sequence's tree. Node 0 is the text's last token, and a parent comes before its children.
struct Tree {
  long long tokens[kNodes], parents[kNodes], depths[kNodes];
  long long path[kNodes], picks[kNodes];  // the accepted nodes, and the token after each
  long long span[kNodes];                 // 0, and how many those are
};

struct Task {
  long long* text;          // [sequences, capacity]
  long long* ends;          // [sequences]
  const long long* limit;   // [1]
  const long long* shifts;  // [2, sequences]
  long long* keys;          // [sequences, 2 * slots]
  int* followers;           // [sequences, 2 * slots, kFollowers]
  float* chances;           // the same
  long long* trees;
  int sequences, capacity, slots, rows;

  DEVICE Tree& tree(int sequence) const { return reinterpret_cast<Tree*>(trees)[sequence]; }
  DEVICE long long* text_of(int sequence) const { return text + uint64(sequence) * capacity; }

  // The first half of a table is for single tokens, whose `before` is -1, and the second for pairs.
  static DEVICE long long key(long long before, int token) { return (before + 2) << 32 | token; }
  DEVICE int entry(int sequence, int before, int token) const {
    return (2 * sequence + (before >= 0)) * slots + ((before + 1) * 40503u + token) % slots;
  }
};
