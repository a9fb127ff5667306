"""The limits that the translator holds. Those on fields, and on a kernel's operations and depth, are the compiler's."""

# Each trip of a static loop counts, and each call of a `ti.func`.
MAX_UNROLLED = 100_000
MAX_INLINING_DEPTH = 128
MAX_ENTRIES = 2**16
# The translator recurses, and a call of a `ti.func` under a few branches takes it about 25 frames deeper.
TRANSLATOR_FRAMES = 1000 + 32 * MAX_INLINING_DEPTH
