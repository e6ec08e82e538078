// The product for few tokens. Lanes hold columns, and each decoded chunk is used from registers.

enum {
  kTokens = 4,  // that share each decoded chunk
  kRowsAtOnce = 32,
};

#ifdef PAIRS
enum { kVectors = 4 };
#else
enum { kVectors = 8 };

INLINE Floats dot_chain(const Floats* values, const Floats* x) {
  Floats sum = values[0] * x[0];
  for (int j = CHAINS; j < kVectors; j += CHAINS) sum += values[j] * x[j];
  return sum;
}

INLINE Floats dot(const Floats* values, const Floats* x) {
  Floats sum = dot_chain(values, x);
  for (int j = 1; j < CHAINS; ++j) sum += dot_chain(values + j, x + j);
  return sum;
}
#endif

INLINE void multiply_rows(const Job* job, int64_t row, int64_t first_token, int tokens,
                          Format format) {
  const Task* task = &job->task;
  const int64_t padded = count_runs(task->columns, kChunk) * kChunk;
  Floats sums[ROWS][kTokens] = {0};
  Span spans[ROWS];
  for (int64_t start = 0; start < task->columns; start += kSpan) {
    const int width = least(kSpan, task->columns - start);
    for (int r = 0; r < ROWS; ++r) {
      open_span(&spans[r], task, least(row + r, task->rows - 1), start, width, format);
    }
    for (int column = 0; column < width; column += kChunk) {
      Floats values[ROWS][kVectors], scales[ROWS];
      for (int r = 0; r < ROWS; ++r) {
        scales[r] = decode_chunk(&spans[r], column, width, format, values[r]);
      }
      for (int t = 0; t < tokens; ++t) {
        const int64_t chunk = ((first_token + t) * padded + start + column) / kChunk;
        const Floats* x = (const Floats*)job->ordered_x + chunk * kVectors;
        for (int r = 0; r < ROWS; ++r) sums[r][t] += dot(values[r], x) * scales[r];
      }
    }
  }
  for (int r = 0; r < ROWS; ++r) {
    for (int t = 0; t < tokens && row + r < task->rows; ++t) {
      store_result(task, first_token + t, row + r, add_lanes(sums[r][t]));
    }
  }
}

// Constant counts let the compiler keep every sum in a register.
INLINE void multiply_tokens(const Job* job, int64_t row, Format format) {
  for (int64_t token = 0; token < job->task.tokens; token += kTokens) {
    switch (least(kTokens, job->task.tokens - token)) {
      case 1: multiply_rows(job, row, token, 1, format); break;
      case 2: multiply_rows(job, row, token, 2, format); break;
      case 3: multiply_rows(job, row, token, 3, format); break;
      default: multiply_rows(job, row, token, 4, format);
    }
  }
}

static TARGET void multiply(void* shared) {
  Job* job = shared;
  for (int64_t row, end; claim_rows(job, kRowsAtOnce, &row, &end);) {
    for (; row < end; row += ROWS) {
      WITH_FORMAT(&job->task, multiply_tokens, job, row);
    }
  }
}
