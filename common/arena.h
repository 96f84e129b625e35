/* Memory for unpacking one protobuf message: no malloc for a small one, and a cap for any. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdalign.h>

struct arena_block;

struct arena {
    ProtobufCAllocator allocator; /* pass its address to *__unpack; never call *__free_unpacked */
    uint8_t *next;
    size_t left;
    size_t budget;
    struct arena_block *blocks;
    alignas(8) uint8_t first[2048];
};

/* Beyond `budget` bytes of heap, unpacking fails: unknown fields take 33 times their size. */
void arena_init(struct arena *arena, size_t budget);

/* Aligned to 8 bytes. NULL when over budget or out of memory. */
void *arena_allocate(struct arena *arena, size_t size);

/* Frees everything that came from the arena. */
void arena_release(struct arena *arena);
