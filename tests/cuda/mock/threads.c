/* Runs a grid of CUDA threads on the host, each on a stack of its own.
 *
 * A thread runs until it reaches a shuffle or a barrier, and a warp runs as far ahead of the others
 * as barriers let it. Blocks, warps and lanes take their turns in a new order at every launch, and
 * shared memory starts as garbage. So a kernel that lacks a barrier, or whose sums depend on the
 * order of blocks, gives wrong or varying results here too.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "mock.h"

enum { WARP = 32, MAX_THREADS = 1024, STACK = (128 << 10) + 64 /* so as to share no cache set */ };
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

typedef struct {
    void *stack_pointer;
    Extent index;
    enum State state;
    int line, source;
    unsigned mask;
    uint64_t value, received;
} Thread;

__thread Extent threadIdx, blockIdx, blockDim, gridDim;

static __thread struct {
    Thread threads[MAX_THREADS], *running;
    char *stacks;
    void *scheduler, **arguments;
    void (*body)(void **);
    const char *fault;
    unsigned seed;
} *launch;

/* Saves the registers that a call must keep, and goes on from another stack. swapcontext would make
 * a system call each time, which is a hundred times slower. */
void switch_stacks(void **from, void *to);
__asm__(".text\n.hidden switch_stacks\nswitch_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "pop %rax; jmp *%rax\n");

static void yield(enum State state, int line) {
    Thread *self = launch->running;
    self->state = state, self->line = line;
    switch_stacks(&self->stack_pointer, launch->scheduler);
}

void mock_barrier(int line) { yield(AT_BARRIER, line); }

unsigned long long mock_shuffle(unsigned mask, unsigned long long value, int source, int line) {
    Thread *self = launch->running;
    self->mask = mask, self->value = value, self->source = source;
    yield(AT_SHUFFLE, line);
    return self->received;
}

void mock_fault(const char *what) {
    launch->fault = what;
    yield(DONE, 0);
}

static void begin_thread(void) {
    launch->body(launch->arguments);
    yield(DONE, 0);
}

static void shuffle_order(unsigned *order, unsigned count) {
    for (unsigned i = 0; i < count; i++) {
        unsigned other = rand_r(&launch->seed) % (i + 1);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

static Extent position(unsigned number, Extent size) {
    return (Extent){number % size.x, number / size.x % size.y, number / size.x / size.y};
}

/* Completes each shuffle that all the lanes of its mask have reached. */
static int exchange(Thread *lanes, int count) {
    int released = 0, waiting = 0;
    for (int i = 0; i < count; i++) {
        if (lanes[i].state != AT_SHUFFLE) continue;
        unsigned mask = lanes[i].mask, arrived = 0;
        waiting = 1;
        for (int j = 0; j < count; j++)
            if (lanes[j].state == AT_SHUFFLE && lanes[j].line == lanes[i].line &&
                lanes[j].mask == mask)
                arrived |= 1u << j;
        if (arrived != (mask & (~0u >> (WARP - count)))) continue;
        for (int j = 0; j < count; j++) {
            if (!(arrived >> j & 1)) continue;
            int source = lanes[j].source;
            lanes[j].received = arrived >> source & 1 ? lanes[source].value : ~0ull;
            lanes[j].state = READY;
        }
        released = 1;
    }
    if (waiting && !released) launch->fault = "a shuffle waits for a lane that does not reach it";
    return released;
}

static void run_warp(Thread *lanes, int count) {
    unsigned order[WARP];
    shuffle_order(order, count);
    do {
        for (int i = 0; i < count && !launch->fault; i++) {
            Thread *thread = launch->running = &lanes[order[i]];
            threadIdx = thread->index;
            if (thread->state == READY) switch_stacks(&launch->scheduler, thread->stack_pointer);
        }
        mock_note_warp_paused();
    } while (!launch->fault && exchange(lanes, count));
}

static void run_block(int count) {
    Thread *threads = launch->threads;
    for (int i = 0; i < count; i++) {
        void **top = (void **)(launch->stacks + (size_t)(i + 1) * STACK);
        top[-1] = NULL, top[-2] = begin_thread; /* below them, six registers */
        threads[i] = (Thread){.stack_pointer = top - 8, .index = position(i, blockDim)};
    }
    unsigned order[MAX_THREADS / WARP], warps = (count + WARP - 1) / WARP;
    while (!launch->fault && threads[0].state != DONE) {
        for (int i = 0; i < count; i++) threads[i].state = READY;
        shuffle_order(order, warps);
        for (unsigned i = 0; i < warps; i++) {
            int first = order[i] * WARP;
            run_warp(threads + first, count - first < WARP ? count - first : WARP);
        }
        for (int i = 1; i < count && !launch->fault; i++)
            if (threads[i].state != threads[0].state || threads[i].line != threads[0].line)
                launch->fault = "the threads of a block do not all reach the same barrier";
    }
}

const char *mock_run_grid(void (*thread)(void **), void **arguments, Extent grid, Extent block,
                          void *shared, unsigned long shared_size) {
    if (!launch) {
        launch = calloc(1, sizeof *launch);
        launch->stacks = mmap(NULL, (size_t)MAX_THREADS * STACK, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
    launch->body = thread, launch->arguments = arguments, launch->fault = NULL;
    gridDim = grid, blockDim = block;
    unsigned blocks = grid.x * grid.y * grid.z, *order = malloc(blocks * sizeof *order);
    shuffle_order(order, blocks);
    for (unsigned i = 0; i < blocks && !launch->fault; i++) {
        blockIdx = position(order[i], grid);
        if (shared) memset(shared, 0xa5, shared_size);
        run_block(block.x * block.y * block.z);
        mock_note_block_done();
    }
    free(order);
    return launch->fault;
}
