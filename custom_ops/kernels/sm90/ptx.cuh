// Hopper's instructions, one function each. Shared memory is named by its 32-bit address.
#pragma once

#include <cuda.h>

#include "kernels/sm90/config.cuh"

namespace paddle_moe::sm90 {

MOE_INLINE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same value, which the compiler now knows to be the same in every lane.
MOE_INLINE int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The sum over this lane and those before it. The shuffle says which lanes add: comparisons would
// be hoisted out of the caller's loops, and would take up five of the seven predicate registers.
MOE_INLINE int LanePrefixSum(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 earlier; shfl.sync.up.b32 earlier|p, %0, %1, 0, 0xffffffff;\n"
        "@p add.s32 %0, %0, earlier; }"
        : "+r"(value)
        : "r"(step));
  }
  return value;
}

MOE_INLINE bool ElectOneLane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kCount>
MOE_INLINE void ShrinkRegisters() {
  static_assert(kCount % 8 == 0 && kCount <= kRegistersAtLaunch);
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
MOE_INLINE void GrowRegisters() {
  static_assert(kCount % 8 == 0 && kCount >= kRegistersAtLaunch);
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

MOE_INLINE int ClusterRank() { return blockIdx.x % kClusterSize; }

MOE_INLINE void SyncCluster() {
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

// Among the 128 threads that pass the same `id`, which must not be 0.
MOE_INLINE void SyncWarpgroup(int id) { asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory"); }

// Barriers in shared memory (mbarrier).

MOE_INLINE void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

MOE_INLINE void FenceBarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

MOE_INLINE void WaitBarrier(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred p;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

MOE_INLINE void ArriveAndExpect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

MOE_INLINE void Arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

MOE_INLINE void ArriveIf(bool wanted, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(int{wanted})
      : "memory");
}

// On the same barrier in the given block of the cluster.
MOE_INLINE void ArriveInBlockIf(bool wanted, uint32_t barrier, int other_rank) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(other_rank), "r"(int{wanted})
      : "memory");
}

// Writes a word in the given block of the cluster, and completes a phase of a barrier there.
MOE_INLINE void SendWordIf(bool wanted, int rank, uint32_t to, uint32_t word, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 to, barrier; setp.ne.b32 p, %4, 0;\n"
      "mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %3, %0;\n"
      "@p mbarrier.arrive.expect_tx.shared::cluster.b64 _, [barrier], 4;\n"
      "@p st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [barrier]; }" ::"r"(
          rank),
      "r"(to), "r"(word), "r"(barrier), "r"(int{wanted})
      : "memory");
}

// Arrives once this thread's earlier CpAsync calls have landed.
MOE_INLINE void CpAsyncArrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Copies into shared memory.

// 16 bytes, or zeros.
MOE_INLINE void CpAsync(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// 4 bytes, or zeros.
MOE_INLINE void CpAsyncWord(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 4 : 0)
               : "memory");
}

// Consecutive bytes, a multiple of 16.
MOE_INLINE void BulkLoad(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

MOE_INLINE void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

MOE_INLINE void TmaLoad(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
      : "memory");
}

// To the same place in both blocks of the cluster, signalling the same barrier in each.
MOE_INLINE void TmaLoadMulticast(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// Only as far as L2.
MOE_INLINE void TmaPrefetch(const CUtensorMap& map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z));
}

// Copies out of shared memory.

// Between this thread's writes to shared memory and a TmaStore of them.
MOE_INLINE void FenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MOE_INLINE void TmaStore(const CUtensorMap& map, int3 at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}

MOE_INLINE void TmaReduceAdd(const CUtensorMap& map, int3 at, uint32_t from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], "
      "[%4];" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}

MOE_INLINE void TmaStoreCommit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until the boxes that this thread has committed may be overwritten.
MOE_INLINE void TmaStoreWait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Accesses by the threads themselves.

// Four 8 x 8 matrices from the MMA's register layout; lane i gives the address of row i.
template <bool kTransposed>
MOE_INLINE void Stmatrix(uint32_t row, const uint32_t* pairs) {
#define MOE_STMATRIX(suffix)                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix                     \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),          \
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) \
               : "memory")
  if constexpr (kTransposed) {
    MOE_STMATRIX(".trans");
  } else {
    MOE_STMATRIX("");
  }
#undef MOE_STMATRIX
}

// Transposes one 8 x 8 matrix in that layout.
MOE_INLINE uint32_t Movmatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

MOE_INLINE void StoreShared(uint32_t to, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory");
}

MOE_INLINE void StoreShared(uint32_t to, float2 pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(pair.x), "f"(pair.y) : "memory");
}

MOE_INLINE uint4 LoadShared(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

MOE_INLINE uint2 LoadSharedPair(uint32_t from) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
  return v;
}

MOE_INLINE uint32_t LoadSharedWord(uint32_t from) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

MOE_INLINE uint32_t LoadSharedByte(uint32_t from) {
  uint32_t byte;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(from) : "memory");
  return byte;
}

// Otherwise `word` stays as it is.
MOE_INLINE void LoadSharedWordIf(bool wanted, uint32_t from, uint32_t& word) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.b32 %0, [%1]; }"
               : "+r"(word)
               : "r"(from), "r"(int{wanted})
               : "memory");
}

MOE_INLINE uint4 LoadSharedIf(bool wanted, uint32_t from) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "r"(from), "r"(int{wanted})
               : "memory");
  return v;
}

// Atomically. `before` gets the old value, and nothing waits for that until it is read. With an
// add, or with no limit, the assembler would pool the lanes and wait at once.
MOE_INLINE void IncrementIf(bool wanted, uint32_t* counter, uint32_t& before) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p atom.global.inc.u32 %0, [%1], 0x7fffffff; }"
      : "+r"(before)
      : "l"(counter), "r"(int{wanted})
      : "memory");
}

}  // namespace paddle_moe::sm90
