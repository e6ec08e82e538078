"""What the choice of a kernel needs to know of a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    arch: str  # NVRTC's name for it
    sms: int
    shared_bytes: int  # of one SM
    use_wgmma: bool  # and with it clusters and TMA
    bandwidth: float = 3.1e6  # bytes a microsecond that kernels reach

    @property
    def capability(self) -> int:
        return int(self.arch.split("_")[1].rstrip("a"))

    @property
    def has_fp8(self) -> bool:
        """Whether it has FP8 tensor cores."""
        return self.capability >= 89

    @property
    def mma_slowdown(self) -> float:
        """An SM's time for mma.sync with float32 sums over an H100's, by the data sheets."""
        if self.capability == 80:
            return 1.6
        return 1 if 90 <= self.capability < 120 else 4  # GeForce cards, which most others are

    @property
    def dense_speedup(self) -> float:
        """What cuBLAS gains over mma.sync from later instructions: wgmma, or tcgen05."""
        return {9: 1.6, 10: 3.6, 11: 3.6}.get(self.capability // 10, 1.0)

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch (PDL)."""
        return self.capability >= 90

    @property
    def exclusive_shared_bytes(self) -> int:
        """Shared memory that keeps two blocks of a kernel apart, yet leaves room for another's.

        Otherwise two of them land on the first SM that the kernel before frees, while others idle.
        """
        return self.shared_bytes // 2 - 1024 + 128

    def shared_budget(self, blocks_per_sm: int) -> int:
        """The driver keeps 1 KiB of each block's share, and barriers with their padding another."""
        return self.shared_bytes // blocks_per_sm - 2048
