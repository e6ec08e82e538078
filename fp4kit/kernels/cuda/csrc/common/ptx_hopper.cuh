// Hopper's instructions, each wrapped once: mbarriers, clusters, TMA and wgmma.
#pragma once

#include "common/ptx.cuh"

// ---- A barrier in shared memory that counts arrivals and bytes

struct Barrier {
  uint64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
    // Or racecheck warns of this thread's own arrival.
    __syncwarp(1u << lane_index());
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive(int times) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(times)
                 : "memory");
  }
  DEVICE void arrive_and_expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Makes new barriers visible to TMA and the rest of the cluster.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// ---- Clusters

// The wait is for every thread of the cluster to arrive or exit. Arriving flushes no writes.
DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same, after which each block sees what the others wrote to their shared memory.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
  wait_for_cluster();
}

DEVICE uint32 address_in_block(const void* local, int rank) {
  uint32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(remote)
      : "r"(shared_address(local)), "r"(rank));
  return remote;
}

DEVICE void arrive_in_block(int rank, Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(&barrier, rank))
      : "memory");
}

// Writes four floats to another block's copy of slots[index], and counts them on its `barrier`.
DEVICE void send_to_block(int rank, float4* slots, int index, const float* values,
                          Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in_block(slots, rank) + 16 * index),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
      "r"(address_in_block(&barrier, rank))
      : "memory");
}

DEVICE float4 read_from_block(int rank, const float* local) {
  float4 quad;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w)
               : "r"(address_in_block(local, rank))
               : "memory");
  return quad;
}

// ---- TMA

// An L2 policy: data read once should not push out the activations.
DEVICE uint64 l2_policy(bool read_once) {
  uint64 evict_first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? evict_first : normal;
}

// Needs no tensor map. The address and the size are multiples of 16 bytes.
DEVICE void prefetch_range_to_l2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

struct alignas(64) TensorMap {
  uint64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Copies the box at (0, y, z). What lies outside the tensor arrives as zeros.
  DEVICE void load(void* shared, int y, int z, Barrier& barrier, uint64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
        "l"(this), "r"(y), "r"(z), "r"(shared_address(&barrier)), "l"(policy)
        : "memory");
  }

  // The same into each of the cluster's `blocks`, a mask of ranks, and counted on their barriers.
  DEVICE void multicast(void* shared, int y, int z, Barrier& barrier, uint16 blocks) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
        "l"(this), "r"(y), "r"(z), "r"(shared_address(&barrier)), "h"(blocks)
        : "memory");
  }
};

// True in one lane of a converged warp.
DEVICE bool elect_one() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// ---- Moving registers between warpgroups

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- wgmma

DEVICE void begin_wgmma_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kBatchesLeftPending>
DEVICE void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeftPending) : "memory");
}

// Describes rows of 128 bytes, swizzled in groups of eight as TMA writes them.
// Adding 1 moves it 16 bytes on.
DEVICE uint64 swizzled_rows_descriptor(const void* shared) {
  constexpr uint64 kSwizzle128 = 1ull << 62, kGroupStride = uint64(1024 / 16) << 32;
  return kSwizzle128 | kGroupStride | (1 << 16) | ((shared_address(shared) & 0x3FFFF) / 16);
}

// sums [64 x tokens] += a [64 x 16] * b [16 x tokens]. C++ cannot spell an operand list whose
// length varies, so the instruction and its accumulators arrive as macros from kernel.py.
#ifdef WGMMA_INSTRUCTION
template <int kGroups>
DEVICE void wgmma(float (&sums)[kGroups][4], const uint32* a, uint64 b) {
  asm volatile(WGMMA_INSTRUCTION : WGMMA_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
#endif
