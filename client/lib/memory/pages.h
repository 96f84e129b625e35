/* Memfds and their mappings. Any thread, with no lock. */
#pragma once

#include "common/error.h"

struct pages {
    uint8_t *base;
    size_t size;
};

size_t pages_page_size(void);

/* The host's memory. */
uint64_t pages_physical_bytes(void);

/* Makes a sealed memfd and maps it, which takes no memory yet. Returns the descriptor, or -1. */
int pages_create(size_t size, struct pages *pages, struct error *error);

/* pages_touch for new pages, which it makes huge where possible. */
bool pages_fill(struct pages pages, struct error *error);

/* The size of a memfd. Fails if it is empty or can shrink. */
bool pages_measure(int fd, size_t *size, struct error *error);

/* Maps `size` bytes, aligned so that huge pages can be used. */
bool pages_map(int fd, size_t size, int protection, struct pages *pages, struct error *error);

/* Makes the pages present, so that this process's cgroup pays for them. Contents are kept. */
bool pages_touch(struct pages pages, struct error *error);

void pages_unmap(struct pages pages);
