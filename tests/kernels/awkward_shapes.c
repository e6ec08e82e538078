// Runs the CPU kernel on buffers of exactly the right size, for AddressSanitizer to watch.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.c"

static void* filled(size_t bytes) { return memset(malloc(bytes), 0x3C, bytes); }

static void run_case(const InstructionSet* set, Task task) {
  const int64_t chunk = 8 * set->lanes, item = task.is_bfloat ? 2 : 4;
  const int64_t padded = (task.columns + chunk - 1) / chunk * chunk;
  void* buffers[] = {
      filled(task.rows * task.columns / 2),
      filled(task.rows * task.columns / task.block),
      filled(task.rows * sizeof(float)),
      filled(task.tokens * task.columns * item),
      filled(task.rows * item),
      filled(task.tokens * task.rows * item),
      filled(task.rows * padded * item),
  };
  task.codes = buffers[0], task.scales = buffers[1], task.multipliers = buffers[2];
  task.x = buffers[3], task.bias = buffers[4], task.y = buffers[5];
  if (fp4kit_multiply(set, NULL, &task)) abort();
  task.y = buffers[6];
  fp4kit_expand(set, NULL, &task);
  for (int i = 0; i < 7; ++i) free(buffers[i]);
}

int main(int count, char** arguments) {
  if (count != 2) return 2;
  const int rows[] = {1, 2, 33, 301}, columns[] = {16, 32, 144, 208, 672, 2048, 2064, 2880};
  int cases = 0;
  for (int r = 0; r < 4; ++r) {
    for (int c = 0; c < 8; ++c) {
      for (int variant = 0; variant < 4 * 6; ++variant, ++cases) {
        Task task = {.rows = rows[r], .block = 16 << variant % 2, .is_bfloat = variant / 2 % 2};
        task.tokens = 1 + variant / 4;
        task.columns = (columns[c] + task.block - 1) / task.block * task.block;
        run_case(fp4kit_instruction_set(arguments[1]), task);
      }
    }
  }
  printf("%d cases\n", cases);
}
