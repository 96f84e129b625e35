#include "common/arena.h"

#include "common/util.h"

#include <stdlib.h>

#define BLOCK_SIZE (32 * KIB)

struct arena_block {
    struct arena_block *next;
    uint8_t data[];
};

void *arena_allocate(struct arena *arena, size_t size)
{
    if (size > SIZE_MAX / 2)
        return NULL;
    size = roundup(size, 8);
    if (size > arena->left) {
        size_t capacity = MAX(size, BLOCK_SIZE);
        struct arena_block *block =
            capacity <= arena->budget ? malloc(sizeof(*block) + capacity) : NULL;
        if (!block)
            return NULL;
        arena->budget -= capacity;
        block->next = arena->blocks;
        arena->blocks = block;
        arena->next = block->data;
        arena->left = capacity;
    }
    void *memory = arena->next;
    arena->next += size;
    arena->left -= size;
    return memory;
}

static void *allocate(void *arena, size_t size)
{
    return arena_allocate(arena, size);
}

static void keep_until_release(void *arena, void *memory)
{
    (void)arena;
    (void)memory;
}

void arena_init(struct arena *arena, size_t budget)
{
    arena->allocator = (ProtobufCAllocator){allocate, keep_until_release, arena};
    arena->next = arena->first;
    arena->left = sizeof(arena->first);
    arena->budget = budget;
    arena->blocks = NULL;
}

void arena_release(struct arena *arena)
{
    while (arena->blocks) {
        struct arena_block *block = arena->blocks;
        arena->blocks = block->next;
        free(block);
    }
}
