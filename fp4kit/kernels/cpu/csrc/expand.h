// Decodes rows into memory: a panel's, or for many tokens whole ones for torch's matmul.

typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));

// A code times its scale is exact in bf16, so this cuts off only zeros.
INLINE Words pair_up(Floats low, Floats high) { return (Words)low >> 16 | (Words)high; }

// Without the row's multiplier. In bf16 a lane holds a pair of columns.
INLINE void expand_span(const Task* task, int64_t row, int64_t start, int width, int is_bfloat,
                        char* out, Format format) {
  Span span;
  open_span(&span, task, row, start, width, format);
  for (int column = 0; column < width; column += kChunk) {
    Floats values[8];
    const Floats scales = decode_chunk(&span, column, width, format, values);
    for (int j = 0; j < 4; ++j) {
#ifdef PAIRS
      const Words both = (Words)values[j];
      const Floats low = (Floats)(both << 16) * scales, high = (Floats)(both & ~0xFFFFu) * scales;
#else
      const Floats low = values[2 * j] * scales, high = values[2 * j + 1] * scales;
#endif
      const Words first = is_bfloat ? pair_up(low, high) : (Words)low;
      memcpy(out, &first, sizeof first), out += sizeof first;
      if (!is_bfloat) memcpy(out, &high, sizeof high), out += sizeof high;
    }
  }
}

#ifndef PAIRS
static TARGET void expand(void* shared) {
  Job* job = shared;
  const Task task = job->task;  // a copy that stores to y cannot alias
  const int64_t padded = count_runs(task.columns, kChunk) * kChunk, item = task.is_bfloat ? 2 : 4;
  for (int64_t row, end; claim_rows(job, kRowsAtOnce, &row, &end);) {
    for (; row < end; ++row) {
      for (int64_t start = 0; start < task.columns; start += kSpan) {
        char* out = (char*)task.y + (row * padded + start) * item;
        const int width = least(kSpan, task.columns - start);
        WITH_FORMAT(&task, expand_span, &task, row, start, width, task.is_bfloat, out);
      }
    }
  }
}
#endif
