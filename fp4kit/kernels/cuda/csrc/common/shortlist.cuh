// The shortlist head: rough scores choose the candidates, and the dense rows score those.
#pragma once

#include "common/ranking.cuh"

using Activation = ACTIVATION;

struct Task {
  const uint16* rough;  // [tokens, vocabulary]
  uint32* thresholds;   // [tokens], as `sortable`
  const Octet* x;       // [tokens, octets]
  const Octet* weight;  // [vocabulary, octets]
  const uint16* bias;   // or null
  float* scores;        // [tokens, vocabulary]: -inf for all but the candidates
  Classes classes;      // of `rough`
  int vocabulary, octets, wanted;
};
