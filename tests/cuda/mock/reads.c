/* Traces a kernel's reads: whether a warp's loads coalesce, and how blocks share them. */
#include <stdint.h>
#include <string.h>

#include "mock.h"

enum { WARP = 32, SECTOR = 32, MAX_LOADS = 1 << 16 };

static struct Reads { int64_t bytes, fetched_bytes, busiest_block_bytes; } *traced;
static int64_t block_bytes;
/* Between two pauses of a warp, the nth loads of its lanes count as one instruction. */
static uintptr_t sectors[MAX_LOADS][WARP];
static int loads[WARP];

void mock_trace_reads(struct Reads *out) { traced = out; }

void mock_note_read(const void *address, int size) {
    if (!traced) return;
    int lane = threadIdx.x % WARP;
    if (loads[lane] < MAX_LOADS)
        sectors[loads[lane]++][lane] = (uintptr_t)address / SECTOR;
    else
        traced->fetched_bytes += SECTOR;
    traced->bytes += size, block_bytes += size;
}

void mock_note_warp_paused(void) {
    if (!traced) return;
    for (int lane = 0; lane < WARP; lane++)
        for (int load = 0; load < loads[lane]; load++) {
            int other = 0;
            while (loads[other] <= load || sectors[load][other] != sectors[load][lane]) other++;
            traced->fetched_bytes += other == lane ? SECTOR : 0;
        }
    memset(loads, 0, sizeof loads);
}

void mock_note_block_done(void) {
    if (!traced) return;
    if (traced->busiest_block_bytes < block_bytes) traced->busiest_block_bytes = block_bytes;
    block_bytes = 0;
}
