/* Pinning regions for GPUs. A pin belongs to its region, and lasts as long. Any thread, with no
 * lock. */
#pragma once

#include "client/lib/gpu/gpu.h"
#include "client/lib/memory/pages.h"
#include "common/byte_queue.h"

/* All zeros is not pinned. */
struct pin {
    pthread_mutex_t lock;
    struct gpu *gpu; /* whose context has pinned it, for all of them */
};

/* Pins the pages unless they are. The thread must have entered `gpu`. */
bool pin_ensure(struct pin *pin, struct pages pages, struct gpu *gpu, struct error *error);

/* Unpinning may wait for all work on the GPU, so a thread does it that lives only meanwhile. All
 * zeros has nothing to do. */
struct unpinner {
    pthread_mutex_t lock;
    pthread_cond_t has_ended;
    struct byte_queue waiting;
    bool is_running;
    bool must_join;
    pthread_t thread;
};

/* Unpins and then unmaps them, soon. */
void unpinner_add(struct unpinner *unpinner, struct pin *pin, struct pages pages);

/* Waits until all that was added is unmapped. */
void unpinner_wait(struct unpinner *unpinner);
