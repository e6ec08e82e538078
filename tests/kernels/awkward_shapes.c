// Runs the CPU kernel on buffers of exactly the right size, for AddressSanitizer to watch.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.c"

static void* filled(size_t bytes) { return memset(malloc(bytes), 0x3C, bytes); }

static void run_case(const InstructionSet* set, Task task) {
  const int64_t chunk = 8 * set->lanes, item = task.is_bfloat ? 2 : 4;
  const int64_t padded = (task.columns + chunk - 1) / chunk * chunk;
  const int64_t blocks = task.block ? (task.columns + task.block - 1) / task.block : 1;
  void* buffers[] = {
      filled(task.rows * task.columns * task.code_bits / 8),
      filled(task.rows * blocks * (task.block % 128 ? 1 : sizeof(float))),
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
  const InstructionSet* set = fp4kit_instruction_set(arguments[1]);
  const int rows[] = {1, 2, 13, 49}, columns[] = {15, 32, 143, 208, 513, 2048, 2064, 2881};
  const int tokens[] = {1, 2, 3, 4, 5, 16, 17, fp4kit_most_tokens(set)};
  const int formats[][2] = {{4, 16}, {4, 32}, {8, 0}, {8, 32}, {8, 128}};
  int cases = 0;
  for (int r = 0; r < 4; ++r) {
    for (int c = 0; c < 8; ++c) {
      for (int variant = 0; variant < 5 * 8; ++variant, ++cases) {
        Task task = {.rows = rows[r], .columns = columns[c], .tokens = tokens[variant / 5]};
        task.code_bits = formats[variant % 5][0], task.block = formats[variant % 5][1];
        task.threads = 1, task.is_bfloat = (r + c) % 2, task.fits_bfloat = r > 0;
        if (task.code_bits == 4) task.columns += -task.columns & (task.block - 1);
        run_case(set, task);
      }
    }
  }
  printf("%d cases\n", cases);
}
