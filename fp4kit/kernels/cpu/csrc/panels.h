// The product for more tokens. A panel of rows is decoded once, into the first-level cache. Lanes
// hold tokens, and each weight is broadcast to them:
//
//                 tokens
//               +-------+-------+
//     row 0     | sums  | sums  |  +=  weight[row][column] * x[column][tokens]
//     row 1     | sums  | sums  |

enum { kLaneColumns = 8 / kVectors, kPanelColumns = 512 * kLaneColumns };

#ifndef PAIRS
INLINE Floats add_product(Floats sums, Floats x, float weight) { return sums + x * weight; }
#endif

typedef struct {
  _Alignas(Floats) float weights[PANEL_ROWS][kPanelColumns / kLaneColumns];
  Floats sums[kMostTokenVectors][PANEL_ROWS];
} Panel;

// Adds one or two vectors of tokens times the panel. Sums that start from zero round less.
INLINE void add_products(Panel* panel, int first, int vectors, const Floats* x, int64_t stride,
                         int width) {
  Floats sums[2][PANEL_ROWS] = {0};
  for (int column = 0; column < width; ++column) {
    for (int r = 0; r < PANEL_ROWS; ++r) {
      for (int v = 0; v < vectors; ++v) {
        sums[v][r] =
            add_product(sums[v][r], x[(first + v) * stride + column], panel->weights[r][column]);
      }
    }
  }
  for (int v = 0; v < vectors; ++v) {
    for (int r = 0; r < PANEL_ROWS; ++r) panel->sums[first + v][r] += sums[v][r];
  }
}

// A panel reads a little of each of many rows, which no hardware prefetcher foresees.
INLINE void prefetch_span(const Task* task, int64_t row, int64_t start, Format format) {
  if (start >= task->columns) row += PANEL_ROWS, start = 0;
  const uint64_t first = least(row, task->rows - 1) * task->columns + start;
  for (int byte = 0; byte < kPanelColumns * format.code_bits / 8; byte += 64) {
    __builtin_prefetch(task->codes + first * format.code_bits / 8 + byte);
  }
  if (format.block < 128) __builtin_prefetch((const char*)task->scales + first / format.block);
}

INLINE void fill_panel(Panel* panel, const Task* task, int64_t row, int64_t start, Format format) {
  const int width = least(kPanelColumns, task->columns - start);
  for (int r = 0; r < PANEL_ROWS; ++r) {
    prefetch_span(task, row + r, start + kPanelColumns, format);
    expand_span(task, least(row + r, task->rows - 1), start, width, kLaneColumns == 2,
                (char*)panel->weights[r], format);
  }
}

// What store_result does, for a vector of tokens at a time. Only the transposition is scalar.
INLINE void store_vector(const Task* task, int first_token, int64_t row, const Floats* sums) {
  const int rows = least(PANEL_ROWS, task->rows - row);
  float values[PANEL_ROWS][LANES];
  uint16_t rounded[PANEL_ROWS][LANES];
  for (int r = 0; r < rows; ++r) {
    const Floats each = sums[r] * task->multipliers[row + r] + load_bias(task, row + r);
    memcpy(values[r], &each, sizeof each);
#pragma GCC unroll 1
    for (int lane = 0; lane < LANES; ++lane) rounded[r][lane] = to_bfloat(values[r][lane]);
  }
  for (int lane = 0; lane < least(LANES, task->tokens - first_token); ++lane) {
    const int64_t first = (first_token + lane) * task->rows + row;
    for (int r = 0; r < PANEL_ROWS && r < rows; ++r) {
      if (task->is_bfloat) {
        ((uint16_t*)task->y)[first + r] = rounded[r][lane];
      } else {
        ((float*)task->y)[first + r] = values[r][lane];
      }
    }
  }
}

static TARGET void multiply_panel(const Job* job, int64_t row) {
  const Task task = job->task;
  const int64_t padded = count_runs(task.columns, kChunk) * kChunk, stride = padded / kLaneColumns;
  const int vectors = count_runs(task.tokens, LANES);
  Panel panel;
  memset(panel.sums, 0, vectors * sizeof panel.sums[0]);
  for (int64_t start = 0; start < task.columns; start += kPanelColumns) {
    WITH_FORMAT(&task, fill_panel, &panel, &task, row, start);
    const Floats* x = (const Floats*)job->ordered_x + start / kLaneColumns;
    const int width = least(kPanelColumns, padded - start) / kLaneColumns;
    for (int v = 0; v + 1 < vectors; v += 2) add_products(&panel, v, 2, x, stride, width);
    if (vectors % 2) add_products(&panel, vectors - 1, 1, x, stride, width);
  }
  for (int v = 0; v < vectors; ++v) store_vector(&task, v * LANES, row, panel.sums[v]);
}

static void multiply_panels(void* shared) {
  // Threads that write to the same cache lines of y slow each other, so each takes a long run.
  const Task* task = &((Job*)shared)->task;
  const int panels = least(1 + task->rows / (16 * PANEL_ROWS * task->threads), 16);
  for (int64_t row, end; claim_rows(shared, panels * PANEL_ROWS, &row, &end);) {
    for (; row < end; row += PANEL_ROWS) multiply_panel(shared, row);
  }
}
